# A 0.4M-parameter GPT-2 from scratch, with its own tokenizer.
architecture:
  model_type: gpt2
  n_embd: 96
  n_layer: 3
  n_head: 4
  n_positions: 128
  activation_function: gelu_pytorch_tanh
  resid_pdrop: 0.0
  embd_pdrop: 0.0
  attn_pdrop: 0.0
tokenizer:
  vocab_size: 512
