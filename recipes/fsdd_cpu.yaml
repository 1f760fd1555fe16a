# @package _global_
# Spoken digits at 8 kHz, in ten minutes on two cores. Deep and narrow learns sooner than wide.
defaults:
  - override /data: fsdd
  - override /model: wavenet

model: {layers: 24, cycle: 6, width: 32, skip_width: 128}
data: {crop: 1024, batch_size: 8}
optim: {lr: 7.0e-3, weight_decay: 0.05, embedding_lr_scale: 0.3}
trainer: {max_time: 9m, accelerator: cpu, devices: 2}  # for so narrow a network, two processes beat two threads
test: true
