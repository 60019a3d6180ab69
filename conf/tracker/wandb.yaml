# Weights & Biases; needs the wandb extra.
kind: wandb
