# @package _global_
# 8-bit MNIST, unconditional, in ten minutes on two cores.
defaults:
  - override /data: mnist
  - override /model: pixelcnn

model: {layers: 14, width: 32, skip_width: 96}
data: {batch_size: 12}
optim: {lr: 6.0e-3, weight_decay: 0.05}
trainer: {max_time: 8m}
test: true
