"""Where amp enters a PyTorch script."""
