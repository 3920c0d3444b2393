"""From cached sequences to the batches of a step: order, balance over ranks, and packing."""
