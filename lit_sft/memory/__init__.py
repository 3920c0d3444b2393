"""Estimating a job's memory, and sizing its micro-batches to fit.

`tracing` measures a pack's activations by running a `replica` of the model on `placeholders`.
`estimate` adds the weights, the gradients and the optimizer state. `budget` chooses the size of the
packs and what to recompute, and `trial` verifies that budget on the real device.
"""
