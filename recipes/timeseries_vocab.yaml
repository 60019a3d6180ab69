# Teach a Llama-family model to continue a numeric series, written in 10,001 new tokens.
defaults:
  - override /model: smollm2
  - override /data: series
  - override /adapter: vocab_extension
  - override /trainer: sft
seed: 3407
data:
  max_length: 2048
  series:
    history: 64
    horizon: 24
    stride: 1
    most_held_out: 50
    bos: true
vocab:
  tokens: series
  train: new
  init: values
  rate_ratio: 0.02
metrics: [forecast_error]
adapter:
  rank: 16
  alpha: 16
  dropout: 0
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optimizer:
  weight_decay: 0.01
train:
  learning_rate: 1.5e-3
  batch_size: 2  # with so few rows, many small steps learn more than a few large ones
  max_steps: 160
  schedule: cosine
  warmup_ratio: 0.05
  max_grad_norm: 1
  log_every: 10
  eval_every: 160
  keep_checkpoints: 1
