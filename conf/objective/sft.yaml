# Supervised fine-tuning, which minimises the cross-entropy of the trained tokens.
kind: sft
