# @package _global_
# A VQ-VAE with 8x8 codes out of 512, then a class-conditional prior, in under half an hour on two cores.
defaults:
  - override /data: cifar10
  - override /model: vq_transformer

model:
  conditional: true
  layers: 6
  width: 192
  heads: 6
  dropout: 0.0
  vqvae: {layers: 2, width: 128, codes: 512}
  vqvae_share: 0.3
data: {flip: true, batch_size: 32}
optim: {lr: 5.0e-3, weight_decay: 0.1}
trainer: {max_time: 15m}
compile: false
test: true
