# @package _global_
# Needs the `sweeps` extra. One SLURM job for each job of the sweep; it starts a process for each of its GPUs.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 240
    cpus_per_task: 8
    gpus_per_node: ${oc.select:trainer.devices,1}
    mem_gb: 32
