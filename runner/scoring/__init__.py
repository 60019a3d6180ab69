"""Metrics, held-out sets, the scorer, and the comparison of scores."""
