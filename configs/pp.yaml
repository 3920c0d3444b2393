# Pipeline parallelism: the layers are cut into two stages. Combines with fsdp, hsdp, cp and tp.
trainer:
  strategy:
    class_path: lit_sft.parallel.ModelParallel
    init_args:
      pipeline: 2
