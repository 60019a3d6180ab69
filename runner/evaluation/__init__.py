"""Generation, metrics and forecasts, for training and for the commands alike."""
