# @package _global_
# Needs the `sweeps` extra. Submitit on this machine: all the jobs of a sweep at once.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 1440
