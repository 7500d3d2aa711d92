# @package _global_
# 39 phones; the 50-speaker dev set and the core test set.
data:
  train: ${corpus}::train
  dev: ${corpus}::dev
  test: ${corpus}::test
  phones: true
model:
  encoder:
    stride: 2  # Phones come at about 12 a second, and bursts far faster.
