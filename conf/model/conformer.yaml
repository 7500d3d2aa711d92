defaults: [transformer, _self_]

encoder:
  type: conformer
  kernel: auto
