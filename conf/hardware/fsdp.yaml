# The model sharded with FSDP2 over hardware.devices GPUs, or over CPU ranks.
sharding: fsdp
quantization: none
backend: transformers
