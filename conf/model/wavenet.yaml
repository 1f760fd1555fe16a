# @package _global_
defaults:
  - override /data: speech

model:
  name: wavenet

presets:
  data: {batch_tokens: 12288}
  optim: {embedding_lr_scale: 0.5}

sizes:
  small:
    model: {layers: 10, width: 32, skip_width: 64}
  base:
    model: {layers: 30, width: 64, skip_width: 256}
    data: {batch_tokens: 65536, crop: 12288}
    optim: {lr: 3.0e-3}
  large:
    model: {layers: 40, width: 128, skip_width: 512}
    data: {batch_tokens: 131072, crop: 16384}
    optim: {lr: 2.0e-3, warmup: 200}
