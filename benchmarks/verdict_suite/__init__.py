"""Small models that 16 bits harm or leave healthy, and the measurement that tells which."""
