# Learn one numeric series from scratch, with a 0.4M-parameter Llama.
defaults:
  - override /model: snip_llama
  - override /data: series
  - override /adapter: none
model:
  architecture:
    initializer_range: 0.06  # at the usual 0.02, close values start too alike to learn in so few steps
data:
  series:
    history: 64
    horizon: 24
    stride: 1
    bins: 500
    most_held_out: 500
vocab:
  init: values
  rate_ratio: 0.1
metrics: [forecast_error]
optimizer:
  weight_decay: 0.1
train:
  learning_rate: 2e-3
  batch_size: 16
  max_steps: 400
  schedule: cosine
  warmup_ratio: 0.05
  log_every: 50
  eval_every: 200
  keep_checkpoints: 1
