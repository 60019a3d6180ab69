"""Imports all that training needs."""

from runner.imports import import_quietly

import_quietly("runner.training.launch", "runner.export.trained", "runner.training.preflight")
