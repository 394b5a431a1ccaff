"""The policy applied to PyTorch. It is imported only once the program has imported torch."""
