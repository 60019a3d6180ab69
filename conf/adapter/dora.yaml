# DoRA: a LoRA that also trains each weight's magnitude.
kind: lora
dora: true
