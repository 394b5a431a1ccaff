"""The means of writing a kernel: vector types for Numba, the compiler's cache, and the thread pool."""
