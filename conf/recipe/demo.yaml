# @package _global_
# Synthetic speech that comes with the package.
data:
  train: ${package:demo/train.jsonl}
  dev: ${package:demo/dev.jsonl}
  test: ${package:demo/test.jsonl}
trainer:
  max_epochs: 12
