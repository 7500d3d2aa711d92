defaults: [conformer, _self_]

transducer_weight: 0.7
ctc_weight: 1.0  # The rest goes to CTC, which teaches the encoder its alignments early.
