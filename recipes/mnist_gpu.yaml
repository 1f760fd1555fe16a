# @package _global_
# Aims at 0.78 bits a pixel in five minutes on one GPU. It has not been run on one.
defaults:
  - override /data: mnist
  - override /model: pixelcnn

model: {layers: 14, width: 96, skip_width: 256, dropout: 0.1}
data: {batch_size: 128}
optim: {lr: 3.0e-3, weight_decay: 0.2}
trainer: {max_time: 280s}
test: true
