"""Imports Unsloth. That must happen before transformers is imported, because Unsloth patches it."""

import importlib
import os

from runner.config.machine import user_cache
from runner.errors import RunFailed, first_line


def import_unsloth() -> None:
    # By default, Unsloth writes the code that it generates into the working folder.
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(user_cache() / "unsloth_compiled_cache"))
    try:
        importlib.import_module("unsloth")
    except Exception as error:
        raise RunFailed(
            f"Unsloth cannot start: {first_line(error).rstrip('.')}. "
            "To train without it, type hardware=auto."
        ) from error
