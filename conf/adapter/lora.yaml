# LoRA on the layers in adapter.targets, by default the usual ones for the architecture.
kind: lora
dora: false
