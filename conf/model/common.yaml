# What every model shares. It has no encoder, so it is a base for others.
ctc_weight: auto  # λ in λ·CTC + (1−λ)·attention
fusion_lm: null   # a neural LM to fuse into the attention decoder
frontend:
  type: log_mel
  sample_rate: auto
  mels: auto
decoder:
  layers: auto
  heads: auto
  ff: auto
  dropout: auto
  smoothing: 0.1
