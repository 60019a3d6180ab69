# Weights & Biases (an extra).
kind: wandb
