"""Carrying out a plan, on amp's primitives or on PyTorch's kernels."""
