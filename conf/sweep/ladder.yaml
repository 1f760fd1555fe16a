# @package _global_
# Ranks five kinds of model on one text. Each network trains on the same number of characters.
defaults:
  - override /data: tinyshakespeare

trainer: {max_steps: 1200}

hydra:
  sweeper:
    params:
      model: ngram,nnlm,rnn,lstm,transformer
