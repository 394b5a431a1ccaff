"""What happens between backward and the next forward: gradients and master weights."""
