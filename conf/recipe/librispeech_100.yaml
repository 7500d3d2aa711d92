# @package _global_
data:
  train: ${corpus}::train-clean-100
  dev: ["${corpus}::dev-clean", "${corpus}::dev-other"]
  test: ["${corpus}::test-clean", "${corpus}::test-other"]
tokenizer:
  kind: unigram
  size: 500
checkpoint:
  average: 10
