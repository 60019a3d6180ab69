# Run snip_sweep on Slurm, with one job for each trial and rung. Copy it and set your partition.
defaults:
  - snip_sweep
  - override /hydra/launcher: submitit_slurm
hardware:
  threads: 2  # nodes, GPUs and cores are requested from the hardware settings
hydra:
  launcher:
    partition: null
    timeout_min: 60
    signal_delay_s: 120  # seconds to finish a step and save before the job's time limit
    array_parallelism: 16
