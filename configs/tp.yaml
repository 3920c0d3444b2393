# Tensor parallelism: each layer is split over two devices. Combines with fsdp, hsdp, cp and pp.
trainer:
  strategy:
    class_path: lit_sft.parallel.ModelParallel
    init_args:
      tensor: 2
