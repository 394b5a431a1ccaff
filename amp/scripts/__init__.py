"""Unedited scripts: running them under a policy, watching them, and capturing their steps."""
