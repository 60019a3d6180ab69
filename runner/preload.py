"""Imported once by the server that forks trials and ranks, so that none of them pays for it."""

import gc

import runner.model.export
import runner.training.session  # noqa: F401

# Objects that the collector never visits stay shared between the forks.
gc.freeze()
