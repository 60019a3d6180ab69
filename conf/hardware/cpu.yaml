# The CPU, in float32.
device: cpu
precision: fp32
quantization: none
backend: transformers
