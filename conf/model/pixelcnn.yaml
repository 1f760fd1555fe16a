# @package _global_
defaults:
  - override /data: digits

model:
  name: pixelcnn

presets:
  data: {batch_tokens: 12544}

sizes:
  small:
    model: {layers: 7, width: 32, skip_width: 64}
  base:
    model: {layers: 10, width: 128, skip_width: 128, dropout: 0.1}
    data: {batch_tokens: 65536}
    optim: {lr: 3.0e-3}
  large:
    model: {layers: 20, width: 256, skip_width: 256, dropout: 0.2}
    data: {batch_tokens: 196608}
    optim: {lr: 2.0e-3, warmup: 200}
