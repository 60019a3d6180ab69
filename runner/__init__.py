"""Recipe Runner: one YAML recipe in, a trained, evaluated, loadable model out."""

import os

from runner.api import evaluate, generate, load, run, sweep
from runner.system.openmp import spin_count

__all__ = ["evaluate", "generate", "load", "run", "sweep"]

# The libraries read these when they are imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
# Else MKL's last bits depend on alignment, on its threads' timing and on their number.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", str(spin_count()))
