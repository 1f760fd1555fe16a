# @package _global_
# The loss of nanoGPT's CPU recipe, 1.88 nats a character, as soon as possible.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model: {layers: 2, width: 128, heads: 4, context: 64}
data: {batch_size: 16}
optim: {lr: 2.0e-2, weight_decay: 0.05, warmup: 5}
trainer: {max_steps: 200, val_check_interval: 100}
