"""Checkpoints in safetensors files."""

from amp.checkpoint.api import load, save

__all__ = ["load", "save"]
