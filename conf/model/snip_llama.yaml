# A 0.4M-parameter Llama from scratch, with a tokenizer that has one token for each byte.
architecture:
  model_type: llama
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 3
  num_attention_heads: 4
  tie_word_embeddings: true
tokenizer:
  vocab_size: 257
