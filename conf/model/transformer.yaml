# @package _global_
defaults:
  - override /data: plays

model:
  name: transformer

presets:
  data: {batch_tokens: 2048}
  optim: {lr: 8.0e-3, weight_decay: 0.2}

sizes:
  small:
    model: {layers: 4, width: 128, heads: 4, context: 128}
  base:
    model: {layers: 6, width: 384, heads: 6, context: 256, dropout: 0.1}
    data: {batch_tokens: 16384}
    optim: {lr: 4.0e-3}
  large:
    model: {layers: 12, width: 768, heads: 12, kv_heads: 4, context: 1024}
    data: {batch_tokens: 32768}
    optim: {lr: 2.0e-3, weight_decay: 0.1, warmup: 200}
