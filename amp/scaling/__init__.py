"""Loss scaling: the pure update rule, the scaler around it, and the finite checks."""
