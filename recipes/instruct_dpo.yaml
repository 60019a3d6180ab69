# After instruct_lora, learn from pairs which answers are better, with DPO.
defaults:
  - override /data: preferences
  - override /objective: dpo
  - override /adapter: all_linear
model:
  source: recipe:instruct_lora  # trained first if need be; its result is the reference
data:
  holdout: 0.25
objective:
  beta: 0.1  # higher keeps the model nearer to the reference
train:
  learning_rate: 1e-4
  batch_size: 8
  epochs: 3
  log_every: 4
