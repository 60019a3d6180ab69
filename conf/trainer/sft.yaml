# The SFTTrainer of TRL.
kind: sft
