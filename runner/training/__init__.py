"""The training step, the trainers around it, and a run's records while it trains."""

import runner.model  # noqa: F401  (its settings must precede any import of the libraries)
