# After instruct_lora, learn from pairs which answers are better, with DPO.
defaults:
  - override /data: preferences
  - override /objective: dpo
  - override /adapter: all_linear
model:
  source: recipe:instruct_lora  # is trained first if it is missing, and is DPO's reference model
data:
  holdout: 0.25
objective:
  beta: 0.1  # a higher value keeps the model closer to the reference model
train:
  learning_rate: 1e-4
  batch_size: 8
  epochs: 3
  log_every: 4
