"""Seeing each call of a PyTorch function, and taking it to the policy and the observers."""
