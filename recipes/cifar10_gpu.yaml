# @package _global_
# Aims at the Gated PixelCNN paper's 3.03 bits/dim, over hours; stop and resume it at will. It has not been run on a GPU.
defaults:
  - override /data: cifar10
  - override /model: pixelcnn

model: {layers: 20, width: 192, skip_width: 256, dropout: 0.2, dilations: [1, 1, 2, 1, 4, 1, 8]}
data: {batch_size: 64, flip: true}
optim: {lr: 2.0e-3, warmup: 200}
trainer: {max_steps: 200000}
test: true
