# The frozen base in 4 bits (bitsandbytes nf4), on a GPU or the CPU.
quantization: nf4
backend: transformers
