"""Generation, metrics and forecasts, for training and for the commands alike."""

import runner.model  # noqa: F401  (its settings must precede any import of the libraries)
