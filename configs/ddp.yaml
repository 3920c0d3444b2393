# DDP: each device holds the unsharded model, and the gradients are averaged.
trainer:
  strategy:
    class_path: lit_sft.parallel.DDP
