defaults: [conformer, _self_]

ctc_weight: 0.7  # the draft is CTC's, so CTC leads
decoder:
  refine: mask
  layers: 2
