# DeepSpeed ZeRO-2: the optimizer state and gradients are sharded, as in the reference experiment.
trainer:
  strategy:
    class_path: lit_sft.parallel.DeepSpeed
    init_args:
      stage: 2
