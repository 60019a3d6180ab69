# Unsloth on one CUDA GPU; add hardware.quantization=nf4 for 4 bits.
device: cuda
precision: auto
backend: unsloth
