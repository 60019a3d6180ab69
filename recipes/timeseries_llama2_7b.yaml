# timeseries_vocab at full size: Llama 2 7B on Unsloth. Add hardware.quantization=nf4 for 4 bits.
defaults:
  - timeseries_vocab
  - override /model: llama2_7b
  - override /hardware: unsloth
  - override /optimizer: adamw_8bit
hardware:
  gradient_checkpointing: true
data:
  series:
    horizon: 8
    stride: 4
    most_held_out: null
    bos: false  # Llama 2's tokenizer already adds BOS
vocab:
  train: all
  rate_ratio: 1
  init: spelling  # use `values` unless the corpus is large
metrics: []  # forecast_error would forecast every held-out window of a large corpus
adapter:
  rank: 16
  alpha: 16
train:
  learning_rate: 2e-4
  batch_size: 128
  epochs: 1
  log_every: 5
  eval_every: 100
