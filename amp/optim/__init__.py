"""Optimizers for the NumPy front end, with PyTorch's arguments and state-dict layout."""

from amp.optim.algorithms import SGD, Adam, AdamW
from amp.optim.base import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
