# Hydra starts from this file, which picks the default option of each config group.
# The defaults of single keys are in the schema under runner/config/, and listed in docs/keys.md.
defaults:
  - _self_
  - hydra/runner
  - model: smollm2_instruct
  - data: instructions
  - objective: sft
  - adapter: lora
  - hardware: auto
  - trainer: hf
  - optimizer: adamw
  - tracker: trackio
  - sweep: grid
  - train: null
  - vocab: null
  - samples: null
  - alerts: null
  - backup: null
  - vars: null
  - recipe: null
