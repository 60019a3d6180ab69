# Teach a vision-language model to describe a picture in three words.
defaults:
  - override /model: smolvlm
  - override /data: shapes
  - override /adapter: all_linear
model:
  processor_args:
    do_image_splitting: false  # a small picture then takes 64 tokens, and not 1,088
data:
  holdout: 0.2
metrics: [exact_match]
train:
  learning_rate: 1e-3
  batch_size: 8
  epochs: 3
  log_every: 5
