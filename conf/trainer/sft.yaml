# TRL's SFTTrainer, which trains the same weights as hf and also logs TRL's figures.
kind: sft
