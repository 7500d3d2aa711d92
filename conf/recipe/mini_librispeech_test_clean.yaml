# @package _global_
# For a copy that has two parts of test-clean, with no speaker in both.
defaults: [mini_librispeech, _self_]

data:
  dev: ${corpus}::test-clean-tune
  test: ${corpus}::test-clean-eval
