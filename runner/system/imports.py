"""Imports the model libraries as fast as that goes, and explains a broken installation."""

import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import metadata

from runner.errors import RunFailed, first_line


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """For a library that reads it on import. Afterwards it is the user's again."""
    own, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        if own is not None:
            os.environ[name] = own


def _explain(error: Exception) -> RunFailed:
    """Transformers imports torchvision and torchaudio if they are there, and hides which failed."""
    for companion in ("torchvision", "torchaudio"):
        try:
            if importlib.util.find_spec(companion):
                importlib.import_module(companion)
        except Exception as cause:
            versions = [f"{name} {metadata.version(name)}" for name in (companion, "torch")]
            return RunFailed(
                f"{versions[0]} does not work with {versions[1]} ({first_line(cause)}). Install "
                f"the release made for that torch, or run `pip uninstall {companion}`."
            )
    return RunFailed(f"A library cannot be imported: {first_line(error)} Try `pip check`.")


def import_quietly(*modules: str) -> None:
    if sys.modules.keys() >= set(modules):  # Freezing again would keep the last run's garbage.
        return
    # The libraries make a million lasting objects. Collecting among them slows the import and
    # every later collection, and would copy their pages in each fork.
    gc.disable()
    try:
        # Some of them print as they are imported, and stdout is for results.
        with redirect_stdout(sys.stderr):
            for module in modules:
                importlib.import_module(module)
    except RunFailed:
        raise
    except Exception as error:
        raise _explain(error) from error
    finally:
        gc.freeze()
        gc.enable()
