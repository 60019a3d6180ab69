"""Imports all that training needs. The server that forks trials and ranks does so once for all."""

import gc
import importlib
import sys
from contextlib import redirect_stdout

# The libraries make a million lasting objects. Collecting among them slows the import and every
# later collection, and would copy their pages in each fork.
gc.disable()
try:
    # Some of them print as they are imported, and stdout is for results.
    with redirect_stdout(sys.stderr):
        for module in ("training.session", "model.export", "training.preflight"):
            importlib.import_module(f"runner.{module}")
finally:
    gc.freeze()
    gc.enable()
