# LoRA on the recipe's targets, or the usual ones for the architecture.
kind: lora
dora: false
