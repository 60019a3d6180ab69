# @package _global_
# LoRA on every linear layer, with the embeddings and the head trained for vocab.tokens.
adapter:
  kind: lora
  dora: false
  targets: all-linear
vocab:
  train: all
