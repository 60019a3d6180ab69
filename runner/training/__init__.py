"""The training step, the trainers around it, and a run's records while it trains."""
