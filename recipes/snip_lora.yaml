# Teach SNIP to tell fables with a LoRA; SNIP is trained first if it is missing.
defaults:
  - override /data: story_examples
  - override /adapter: lora
  - override /hardware: cpu
seed: 43
model:
  source: recipe:snip_pretrain
data:
  too_long: split
adapter:
  rank: 4
  alpha: 8
  dropout: 0.05
  targets: [c_attn, c_proj, c_fc]
train:
  learning_rate: 2e-3
  batch_size: 32
  max_steps: 300
  schedule: cosine
  warmup_ratio: 0.05
  log_every: 10
  eval_every: 50
  save_every: 100
  keep_checkpoints: 2
samples:
  prompts: ["The Fox and the"]
