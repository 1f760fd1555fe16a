# @package _global_
defaults:
  - override /data: plays

model:
  name: lstm

presets:
  data: {batch_tokens: 2048, crop: 64}

sizes:
  small:
    model: {layers: 1, width: 256}
  base:
    model: {layers: 2, width: 512, dropout: 0.1}
  large:
    model: {layers: 3, width: 1024, dropout: 0.2}
