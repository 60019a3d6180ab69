# Teach a base model to follow instructions, with a LoRA on all linear layers.
defaults:
  - override /data: instructions
  - override /adapter: all_linear
seed: 42
model:
  source:  # the first of these that exists is used
    - ./models/SmolLM2-135M
    - HuggingFaceTB/SmolLM2-135M
adapter:
  rank: 16
  alpha: 32
  dropout: 0.05
train:
  learning_rate: 5e-4
  batch_size: 8
  epochs: 1
  schedule: linear
  log_every: 50
  eval_every: 250
  save_every: 250
  keep_checkpoints: 3
backup:
  dir: ${output_dir}/backups
