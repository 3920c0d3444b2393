"""Sharding and context, tensor and pipeline parallelism, as the axes of one device mesh."""
