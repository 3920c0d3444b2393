# DeepSpeed ZeRO-1: the optimizer state is sharded.
trainer:
  strategy:
    class_path: lit_sft.parallel.DeepSpeed
    init_args:
      stage: 1
