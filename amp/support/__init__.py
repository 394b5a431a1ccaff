"""Helpers that know nothing about precision: files, messages, nests and optional imports."""
