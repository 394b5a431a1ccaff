"""The NumPy front end: `Tensor`, `Array`, the tape, and one short definition per op."""
