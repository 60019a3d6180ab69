"""Imports all that training needs, as fast as that goes."""

import gc
import importlib
import sys
from contextlib import redirect_stdout


def import_quietly(*modules: str) -> None:
    # The libraries make a million lasting objects. Collecting among them slows the import and
    # every later collection, and would copy their pages in each fork.
    gc.disable()
    try:
        # Some of them print as they are imported, and stdout is for results.
        with redirect_stdout(sys.stderr):
            for module in modules:
                importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


import_quietly("runner.training.session", "runner.model.export", "runner.training.preflight")
