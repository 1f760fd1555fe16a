# @package _global_
# Aims at 1.40 nats a character in two minutes on one GPU. It has not been run on one.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model: {layers: 6, width: 256, heads: 4, context: 256, dropout: 0.2}
data: {batch_size: 64}
optim: {lr: 6.0e-3, weight_decay: 0.5}
trainer: {max_steps: 2000, max_time: 100s}
