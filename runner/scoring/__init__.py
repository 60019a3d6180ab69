"""Scores finished runs and their bases: as a run's last stage, and for `eval`."""
