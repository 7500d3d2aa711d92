# @package _global_
# The corpus has no test set. dev-clean-2 serves as one, and the dev set comes from training speakers.
data:
  train: ${corpus}::train-clean-5
  test: ${corpus}::dev-clean-2
