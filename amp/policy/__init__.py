"""What runs in which precision: the op vocabulary, device profiles and `Policy`. No arrays, no kernels."""
