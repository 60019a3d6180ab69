# A CUDA GPU, in mixed bfloat16; hardware.device=cpu works too.
device: cuda
precision: bf16
quantization: none
backend: transformers
