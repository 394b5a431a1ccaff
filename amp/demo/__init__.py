"""What `amp demo` runs: a small byte-level GPT, trained under a policy and again in fp32."""
