"""Trying policies until one is verified."""
