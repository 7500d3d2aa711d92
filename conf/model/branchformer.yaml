defaults: [conformer, _self_]

encoder:
  type: branchformer
