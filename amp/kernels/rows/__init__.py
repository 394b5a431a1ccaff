"""Kernels that sum along an axis: reductions, softmax and the norms."""
