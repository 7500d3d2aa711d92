defaults: [common, _self_]

encoder:
  type: recurrent
  cell: lstm      # or gru
  bidirectional: true
  dim: auto
  layers: auto
  channels: auto
  stride: auto
  dropout: auto
