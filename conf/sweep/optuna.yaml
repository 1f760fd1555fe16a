# @package _global_
# Needs the `sweeps` extra. Give the search space on the command line: 'optim.lr=tag(log,interval(1e-3,2e-2))'
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
