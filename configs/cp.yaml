# Context parallelism: two devices split each micro-batch's tokens. Combines with fsdp, hsdp, tp and pp.
trainer:
  strategy:
    class_path: lit_sft.parallel.ModelParallel
    init_args:
      context: 2
