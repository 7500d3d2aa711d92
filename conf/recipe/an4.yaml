# @package _global_
data:
  train: ${corpus}::train
  test: ${corpus}::test
  dev_share: 0.08
