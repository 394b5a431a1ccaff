"""`Step`: a model with its loss function, which can be run again and again without a trace."""
