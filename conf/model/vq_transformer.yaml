# @package _global_
defaults:
  - override /data: digits

model:
  name: vq_transformer

presets:
  data: {batch_tokens: 2048}
  optim: {weight_decay: 0.3}

sizes:
  small:
    model: {layers: 4, width: 128, heads: 4, context: 256, dropout: 0.1, vqvae: {layers: 2, width: 64, codes: 128}}
  base:
    model: {layers: 6, width: 384, heads: 6, context: 512, dropout: 0.1, vqvae: {layers: 3, width: 128}}
    data: {batch_tokens: 16384}
    optim: {lr: 3.0e-3}
  large:
    model: {layers: 12, width: 768, heads: 12, context: 1024, dropout: 0.1, vqvae: {layers: 4, width: 256, codes: 4096}}
    data: {batch_tokens: 32768}
    optim: {lr: 2.0e-3, warmup: 200}
