# Train SNIP, a 0.4M-parameter story model, and its tokenizer from scratch.
defaults:
  - override /model: snip
  - override /data: stories
  - override /adapter: none
  - override /hardware: cpu
seed: 42
data:
  blocks: true
optimizer:
  weight_decay: 0.01
train:
  learning_rate: 8e-4
  batch_size: 16
  max_steps: 800
  schedule: cosine
  warmup_ratio: 0.05
  log_every: 20
  eval_every: 100
  save_every: 200
  keep_checkpoints: 2
alerts:
  loss_above: 7
  after_step: 200
samples:
  prompts: ["Once upon a time"]
