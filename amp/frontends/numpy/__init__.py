"""The NumPy front end: `Tensor`, the tape, one dispatcher, and one short definition per op."""
