# Supervised tuning: the cross-entropy of the trained tokens.
kind: sft
