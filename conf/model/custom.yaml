# Your own encoder: model=custom model.encoder._target_=my_module.MyEncoder +model.encoder.NAME=VALUE
defaults: [common, _self_]

encoder:
  _target_: ???
