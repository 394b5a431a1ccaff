"""Watching a training run for a forward pass that 16 bits break."""
