# @package _global_
# A 22 kHz vocoder, over hours; stop and resume it at will. LJSpeech has no test set. It has not been run on a GPU.
defaults:
  - override /data: ljspeech
  - override /model: wavenet

model: {layers: 30, width: 64, skip_width: 256}
data: {sample_rate: 22050, mels: 80, hop: 256, crop: 12288, batch_size: 16}
optim: {lr: 2.0e-3, warmup: 200}
trainer: {max_steps: 100000}
