# @package _global_
# Dynamically binarised MNIST, unconditional, in ten minutes on two cores.
defaults:
  - override /data: mnist_binary
  - override /model: pixelcnn

model: {layers: 14, width: 32, skip_width: 64}
data: {batch_size: 16}
optim: {lr: 6.0e-3, weight_decay: 0.05}
trainer: {max_time: 9m, accelerator: cpu, devices: 2}  # for so narrow a network, two processes beat two threads
test: true
