# @package _global_
defaults: [librispeech_100, _self_]

data:
  train: ["${corpus}::train-clean-100", "${corpus}::train-clean-360", "${corpus}::train-other-500"]
tokenizer:
  size: 2000
