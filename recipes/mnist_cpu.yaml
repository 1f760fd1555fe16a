# @package _global_
# 8-bit MNIST, unconditional, in under ten minutes on two cores.
defaults:
  - override /data: mnist
  - override /model: pixelcnn

model: {layers: 14, width: 32, skip_width: 96}
data: {batch_size: 16}
optim: {lr: 6.0e-3, weight_decay: 0.05}
trainer: {max_time: 5m, accelerator: cpu, devices: 2}  # for so narrow a network, two processes beat two threads
test: true
