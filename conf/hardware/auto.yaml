# CUDA, Apple's MPS or the CPU, in the precision that suits it.
device: auto
precision: auto
backend: transformers
