# Teach a Llama-family model to continue a numeric series, as 10,001 new tokens.
defaults:
  - override /model: smollm2
  - override /data: series
  - override /adapter: vocab_extension
  - override /trainer: sft
  - override /optimizer: adamw_8bit
seed: 3407
data:
  max_length: 2048
  series:
    history: 64
    horizon: 8
    stride: 8
vocab:
  tokens: series
adapter:
  rank: 16
  alpha: 16
  dropout: 0
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optimizer:
  weight_decay: 0.01
train:
  learning_rate: 2e-4
  batch_size: 8
  epochs: 1
  schedule: cosine
  warmup_ratio: 0.05
  max_grad_norm: 1
  log_every: 5
  keep_checkpoints: 1
