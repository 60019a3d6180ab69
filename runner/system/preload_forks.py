"""Imports the training libraries in the fork server, so that CPU trials and ranks inherit them."""

import logging
import signal
from contextlib import suppress

from runner.errors import RunFailed
from runner.system.imports import environment_variable, import_quietly

# The server must survive a hang-up, as the parent needs it to pass the signal on to the children.
signal.signal(signal.SIGHUP, signal.SIG_IGN)
# bitsandbytes warns about missing kernels that no run needs.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
# A failed import is ignored here, because each child tries again and can report the error.
# The GPUs are hidden, as bitsandbytes queries CUDA on import, which makes forking impossible.
with suppress(RunFailed), environment_variable("CUDA_VISIBLE_DEVICES", ""):
    import_quietly("runner.system.preload")
    # PEFT imports bitsandbytes when it builds any LoRA, and that would load torch's compiler. On
    # a CPU the compiler would only unpack odd-sized 4-bit layers, which gives the same values.
    with environment_variable("TORCHDYNAMO_DISABLE", "1"):
        import_quietly("bitsandbytes")
    import_quietly("trl.trainer.sft_trainer")
