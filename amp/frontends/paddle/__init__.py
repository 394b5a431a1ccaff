"""The front end for Paddle's dynamic graph."""
