"""Counts the syncs, or waits of the host for the card, on a real or a simulated GPU."""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def recorded_syncs():
    """Yields a list that gets the file and line of each sync in the block, as it happens."""
    places = []

    def note(message, category, filename, line, *unused):
        if "synchronizing CUDA operation" in str(message):
            places.append(f"{filename}:{line}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
