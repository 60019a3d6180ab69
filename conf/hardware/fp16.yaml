# A CUDA GPU, in mixed float16.
device: cuda
precision: fp16
quantization: none
backend: transformers
