"""The operations that a step spends its time on, other than the frozen matrix products.

Each op has a plain definition, whose gradient comes from autograd, and a fast version, which
computes the same with less memory and fewer passes over that memory. `kernels` compares the two on
the user's device before the fast version is used.
"""
