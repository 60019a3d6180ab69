# The Trainer of transformers.
kind: hf
