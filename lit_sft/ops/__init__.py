"""The operations that a step spends its time on, other than the frozen matrix products.

Each op has a file. `plain` is its definition, and autograd gives that one's gradient. The
fast version computes the same with less memory and fewer passes over it. `kernels` compares the
two on the user's device before the fast one is used.
"""
