"""Tensor and pipeline parallelism, and the strategy that combines them."""
