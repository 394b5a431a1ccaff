"""Running one step in fp32 and under a policy, and pairing the two runs op by op."""
