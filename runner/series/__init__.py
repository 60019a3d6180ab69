"""Numeric series: reading them, turning them into tokens, and forecasting them."""
