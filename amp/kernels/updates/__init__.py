"""What a step does to all its gradients at once: the finite check, unscaling and the optimizers."""
