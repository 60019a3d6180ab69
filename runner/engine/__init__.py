"""The engine, which is the only caller of the model in training and scoring."""
