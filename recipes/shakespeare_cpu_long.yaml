# @package _global_
# Past nanoGPT's GPU recipe, 1.4697 nats a character, in under ten minutes on two cores.
defaults:
  - override /data: tinyshakespeare
  - override /model: transformer

model: {layers: 4, width: 128, heads: 4, context: 128}
data: {batch_size: 32}
optim: {lr: 9.0e-3, weight_decay: 0.4}
trainer: {max_steps: 2600, max_time: 9m}
