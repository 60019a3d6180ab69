# Train a LoKr adapter with Prodigy and NEFTune, on two instruction sets.
defaults:
  - override /model: smollm2
  - override /data: instruction_mix
  - override /adapter: lokr
  - override /optimizer: prodigy
seed: 3407
data:
  max_length: 1024
  loss_on: responses
vocab:
  tokens: []  # optional extra tokens
adapter:
  factor: 16
  scale: 1
optimizer:
  weight_decay: 0.1
  betas: [0.9, 0.95]
  bias_correction: true
  decouple: true
  initial_step: 1.5e-2  # 24 steps are too few for Prodigy to raise it. Lower it for longer runs.
train:
  learning_rate: 0.5
  batch_size: 8
  epochs: 1
  schedule: cosine
  floor_ratio: 0.02  # the learning rate decays from 0.5 to 0.01
  max_grad_norm: 1
  neftune_alpha: 5  # lokr_phi2 uses 50, which is too much noise for short rows and a small model
  log_every: 1
  save_every: 1000
