"""What the server that forks CPU trials and ranks imports, once for all of them."""

import logging
import signal
from contextlib import suppress

from runner.errors import RunFailed
from runner.system.imports import environment_variable, import_quietly

# The parent passes a hang-up on to its children, and finds them through this server.
signal.signal(signal.SIGHUP, signal.SIG_IGN)
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It asks for kernels that no run needs.
# After a failure, each child tries again, and can report it.
# bitsandbytes asks CUDA about its cards on import, and a process that has done so cannot be forked.
with suppress(RunFailed), environment_variable("CUDA_VISIBLE_DEVICES", ""):
    import_quietly("runner.system.preload")
    # PEFT imports bitsandbytes when it builds any LoRA, and that would load torch's compiler. On
    # a CPU it only compiles the unpacking of odd-sized 4-bit layers, to the same values.
    with environment_variable("TORCHDYNAMO_DISABLE", "1"):
        import_quietly("bitsandbytes")
    import_quietly("trl.trainer.sft_trainer")
