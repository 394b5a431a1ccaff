"""Automatic mixed precision for NumPy, PyTorch and Paddle."""

import lazy_loader

__version__ = "0.1.0"

# The names are in __init__.pyi. They load on first use: ml_dtypes 0.7 alone takes most of a second to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
