# ORPO on preference pairs: supervised and preference tuning in one stage, with no reference model.
kind: orpo
