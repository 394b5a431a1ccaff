"""Watching a training run for a forward pass that 16 bits break."""

from amp.tuning.watching.watcher import Watcher as Watcher
from amp.tuning.watching.watcher import watch as watch
