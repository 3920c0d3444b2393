"""How much memory a job needs, and how it is cut to fit.

`tracing` measures a pack's activations by running a `replica` of the model on `placeholders`.
`estimate` adds the weights, the gradients and the optimizer's state. `budget` chooses the size of
the packs and what to recompute, and `trial` tries that choice on the real device.
"""
