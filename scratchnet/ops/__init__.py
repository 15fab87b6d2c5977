"""Differentiable operations on arrays: `Function`s, each with its forward and backward pass.

The mathematics of each back-end primitive that they call is in `scratchnet.backends.portable`.
"""
