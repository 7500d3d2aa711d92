defaults: [conformer, _self_]

ctc_weight: 1.0
