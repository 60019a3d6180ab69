"""Imports the large model libraries quickly, and explains a broken installation."""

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
    """Sets an environment variable inside the block, and restores its previous state afterwards."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if previous is not None:
            os.environ[name] = previous


def _explain(error: Exception) -> RunFailed:
    """Returns the error for a failed import, which names a broken torchvision or torchaudio.

    Transformers imports both of them if they are installed, and hides which one failed.
    """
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
    """Imports the modules with the garbage collector paused and their prints sent to stderr.

    A failed import is raised as a `RunFailed` that says how to repair the installation.
    """
    if sys.modules.keys() >= set(modules):  # A second `gc.freeze` would keep a run's garbage alive.
        return
    # The libraries create a million long-lived objects. Scanning them for garbage slows the import
    # and every later collection, and would copy their memory pages in each forked process.
    gc.disable()
    try:
        # Some libraries print as they are imported, and stdout is for results.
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
