"""Turning a call and the policy's decision for it into a plan, which is plain data."""
