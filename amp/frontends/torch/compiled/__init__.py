"""Tracing a policy into the graphs of `torch.compile`."""
