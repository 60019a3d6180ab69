"""Recipe Runner: one YAML recipe in, a trained, evaluated, loadable model out.

The main functions are reached from here, as in `runner.run`. `runner.api` has them all.
"""

import os
from typing import TYPE_CHECKING

from runner import api, errors
from runner.system.openmp import spin_count

__all__ = ["api", "check", "errors", "evaluate", "generate", "load", "run", "sweep"]

if TYPE_CHECKING:
    from runner.api import check, evaluate, generate, load, run, sweep
else:

    def __getattr__(name):
        """Returns a main function, importing it on first use so that `--help` stays quick."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__():
        return sorted({*globals(), *__all__})


# The libraries read these variables when they are imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
# Without this, the last bits of MKL's results depend on memory alignment, and on the timing and
# the number of its threads. It costs a step under 1% with AVX2, and about 4% with AVX-512.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", str(spin_count()))
