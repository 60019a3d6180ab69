# ORPO, on pairs: supervised tuning and preferences in one stage, with no reference.
kind: orpo
