"""Runs the model for training and scoring. No other code calls the model for those two."""
