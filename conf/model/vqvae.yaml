# @package _global_
defaults:
  - override /data: digits

model:
  name: vqvae

presets:
  data: {batch_tokens: 65536}

sizes:
  small:
    model: {layers: 2, width: 64}
  base:
    model: {layers: 3, width: 128}
    optim: {lr: 3.0e-3}
  large:
    model: {layers: 4, width: 256, codes: 4096}
    optim: {lr: 2.0e-3, warmup: 200}
