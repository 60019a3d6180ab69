# snip_sweep on Slurm, one job for each trial and rung. Copy it and set your partition.
defaults:
  - snip_sweep
  - override /hydra/launcher: submitit_slurm
hardware:
  threads: 2  # nodes, GPUs and cores are requested from the hardware settings
hydra:
  launcher:
    partition: null
    timeout_min: 60
    signal_delay_s: 120  # time to finish a step and save before the limit
    array_parallelism: 16
