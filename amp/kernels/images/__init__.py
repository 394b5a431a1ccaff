"""Convolution, pooling and interpolation."""
