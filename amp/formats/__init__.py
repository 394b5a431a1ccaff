"""Number formats as records, with one slow reference rounding. No kernels."""
