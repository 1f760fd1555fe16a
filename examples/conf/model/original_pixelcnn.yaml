# @package _global_
defaults:
  - override /data: digits

network: examples/original_pixelcnn.py:OriginalPixelCNN

model:
  layers: 7
  width: 32

data:
  batch_size: 16
  binarize: dynamic
