# Hydra starts from this file, which picks the default option of each config group.
# The defaults of single keys are in the schema under runner/config/, and listed in docs/keys.md.
defaults:
  - _self_
  - model: smollm2_instruct
  - data: instructions
  - objective: sft
  - adapter: lora
  - hardware: auto
  - trainer: hf
  - optimizer: adamw
  - tracker: trackio
  - sweep: grid
  - recipe: null
  - override hydra/sweeper: recipe
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:output_dir,outputs}/sweeps/.launcher
    subdir: ""
