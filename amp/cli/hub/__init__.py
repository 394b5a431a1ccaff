"""`hf:NAME`: a Hugging Face model with its step and batches, and no script to write."""

from amp.cli.hub.loading import PREFIX as PREFIX
from amp.cli.hub.loading import HubOptions as HubOptions
from amp.cli.hub.loading import load as load
