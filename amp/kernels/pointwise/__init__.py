"""Elementwise formulas, and the one kernel that runs them."""
