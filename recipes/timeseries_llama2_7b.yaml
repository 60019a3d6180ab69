# timeseries_vocab at full size: Llama 2 7B on Unsloth. Add hardware.quantization=nf4 for 4 bits.
defaults:
  - timeseries_vocab
  - override /model: llama2_7b
  - override /hardware: unsloth
hardware:
  gradient_checkpointing: true
train:
  batch_size: 128
data:
  series:
    stride: 4
