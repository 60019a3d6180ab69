# @package _global_
# Hydra's own settings. In the primary config, they would win over a recipe's choice of a sweeper.
defaults:
  - override /hydra/sweeper: recipe
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:output_dir,outputs}/sweeps/.launcher
    subdir: ""
