# LoRA on every linear layer but the head.
kind: lora
dora: false
targets: all-linear
