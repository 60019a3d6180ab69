# lokr_prodigy at full size: Phi-2 in fp16 on two GPUs, logged to Weights & Biases.
defaults:
  - lokr_prodigy
  - override /model: phi2
  - override /hardware: fp16
  - override /tracker: wandb
hardware:
  devices: 2
  gradient_checkpointing: true
  matmul_precision: medium
optimizer:
  initial_step: 1e-6
train:
  neftune_alpha: 50
  batch_size: 64
  epochs: 5
