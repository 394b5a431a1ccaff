"""From a broken training step to a policy that was checked against fp32 gradients."""
