"""Importing this module imports everything that training needs, including torch."""

from runner.system.imports import import_quietly

import_quietly(
    "runner.training.launch", "runner.export.streamed_trained", "runner.training.preflight"
)
