# DeepSpeed ZeRO-3: the weights are sharded too, and gathered one layer at a time.
trainer:
  strategy:
    class_path: lit_sft.parallel.DeepSpeed
    init_args:
      stage: 3
