"""Scaling and rounding matrices to 8 bits and fewer."""
