# ZeRO-3, with the weights on a local disk. Needs libaio's headers and a C++ compiler.
# Set --trainer.strategy.nvme_path to a folder on that disk.
trainer:
  strategy:
    class_path: lit_sft.parallel.DeepSpeed
    init_args:
      stage: 3
      offload_optimizer: true
      nvme_path: offload
