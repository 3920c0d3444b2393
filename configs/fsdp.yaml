# PyTorch's FSDP: the weights are sharded, and gathered one layer at a time. Combines with cp, tp and pp.
trainer:
  strategy:
    class_path: lit_sft.parallel.FSDP
    init_args:
      shard: all
