"""Imports all that training needs. The server that forks trials and ranks does so once for all."""

import gc
import importlib

# The libraries make a million lasting objects. Collecting among them slows the import and every
# later collection, and would copy their pages in each fork.
gc.disable()
try:
    for module in ("runner.training.session", "runner.model.export", "runner.training.preflight"):
        importlib.import_module(module)
finally:
    gc.freeze()
    gc.enable()
