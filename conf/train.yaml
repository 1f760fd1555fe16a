# Options and their defaults are listed by `python -m armodels.train --help`. These files hold what differs by model.
# Values apply in this order: a model's `presets`, its `sizes`, `fine_tuning` if init= is given, then all the rest.
defaults:
  - _self_
  - data: plays
  - model: transformer
  - recipe: null
  - sweep: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

size: small

fine_tuning:
  optim: {name: adamw, lr: 1.0e-4, embedding_lr_scale: 1, weight_decay: 0.0}

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: ${hydra.job.num}
