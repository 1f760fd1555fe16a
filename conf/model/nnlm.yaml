# @package _global_
defaults:
  - override /data: plays

model:
  name: nnlm

presets:
  data: {batch_tokens: 2048}

sizes:
  small:
    model: {layers: 2, width: 512}
  base:
    model: {layers: 3, width: 1024}
  large:
    model: {layers: 4, width: 2048}
