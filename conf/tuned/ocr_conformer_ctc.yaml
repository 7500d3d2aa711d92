# @package _global_
# A letter is about four frames wide, so attention sees a word or so to each side.
model:
  encoder:
    kernel: 7
    reach: 16
