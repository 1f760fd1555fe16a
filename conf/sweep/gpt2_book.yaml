# @package _global_
# Fine-tunes GPT-2 at two learning rates. Give the book as data.path=BOOK.txt.
init: hf:openai-community/gpt2
model: {context: 256}
data: {batch_size: 4}
trainer: {max_steps: 30, val_check_interval: 15}

hydra:
  sweeper:
    params:
      ++optim.lr: 1e-4,3e-4
