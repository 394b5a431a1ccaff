"""Paddle's and PyTorch's spellings, kept out of the core."""
