# @package _global_
# One language's folder. Its size and script decide the tokenizer and the model.
data:
  train: ${corpus}::train
  dev: ${corpus}::dev
  test: ${corpus}::test
