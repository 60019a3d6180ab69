"""What the server that forks CPU trials and ranks imports, once for all of them."""

import logging
import os
import signal

from runner.errors import RunFailed
from runner.imports import import_quietly

# The parent passes a hang-up on to its children, and finds them through this server.
signal.signal(signal.SIGHUP, signal.SIG_IGN)
# bitsandbytes asks CUDA about its cards on import, and a process that has done so cannot be forked.
_visible = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It asks for kernels that no run needs.
try:
    # PEFT imports bitsandbytes when it builds any LoRA.
    import_quietly("runner.preload", "bitsandbytes", "trl.trainer.sft_trainer")
except RunFailed:
    pass  # Each child tries again, and can report it.
finally:
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if _visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = _visible
