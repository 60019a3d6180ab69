# DPO, on pairs of a chosen and a rejected answer. The starting model is the reference.
kind: dpo
