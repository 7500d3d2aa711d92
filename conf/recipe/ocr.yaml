# @package _global_
# The lines that recipes/ocr renders.
defaults:
  - override /model: conformer_ctc

data:
  train: ${corpus}/train.jsonl
  dev: ${corpus}/dev.jsonl
  test: ${corpus}/test.jsonl
  batch_seconds: 60
model:
  encoder:
    dim: 128
    layers: 4
    dropout: 0.0
augment:
  speeds: [0.8, 0.9, 1.0, 1.1, 1.25]
  time_masks: 0
  band_masks: 0
optim:
  lr: 4e-3
trainer:
  max_epochs: 1
search:
  lm: null  # It would be one of Python's manual.
