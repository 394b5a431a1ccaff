"""From a call's form and the policy's decision to a plan, which is plain data."""
