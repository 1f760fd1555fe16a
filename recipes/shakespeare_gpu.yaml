# @package _global_
# Aims at the loss of nanoGPT's GPU recipe, 1.4697 nats a character. It has not been run on a GPU.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model: {layers: 4, width: 256, heads: 4, context: 256, dropout: 0.1}
data: {batch_size: 64}
optim: {lr: 6.0e-3, weight_decay: 0.5}
trainer: {max_steps: 900}
compile: false
