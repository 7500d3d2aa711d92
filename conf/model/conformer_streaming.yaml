# For live and offline use: causal convolutions, and attention trained on chunks of random sizes.
defaults: [conformer, _self_]

encoder:
  history: 64     # how many frames before its chunk attention sees; `reach` may lower it
