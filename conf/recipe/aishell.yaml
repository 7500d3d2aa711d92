# @package _global_
data:
  train: ${corpus}::train
  dev: ${corpus}::dev
  test: ${corpus}::test
tokenizer:
  kind: char
checkpoint:
  average: 10
