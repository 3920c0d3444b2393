# PyTorch's FSDP: the weights are sharded, and gathered one layer at a time.
trainer:
  strategy:
    class_path: lit_sft.parallel.FSDP
