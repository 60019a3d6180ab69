# Find the best rank and learning rate for snip_lora by successive halving.
defaults:
  - snip_lora
  - override /sweep: halving
sweep:
  over:
    adapter.rank: [2, 4, 8, 16]
    train.learning_rate: [5e-4, 2e-3, 8e-3, 3.2e-2]
