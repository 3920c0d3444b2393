# Hybrid sharding: FSDP within each node, and replicas across the nodes. Combines with cp, tp and pp.
trainer:
  strategy:
    class_path: lit_sft.parallel.FSDP
    init_args:
      shard: node
