# @package _global_
defaults:
  - override /data: plays

model:
  name: ngram

sizes:
  small:
    model: {order: 5}
  base:
    model: {order: 7}
  large:
    model: {order: 9}
