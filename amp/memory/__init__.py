"""Less memory for a training step on the NumPy front end: recomputation, its planner, and the buffer pool."""

from amp.memory.optimizing import MemoryReport, MemoryUse, memory_optimize
from amp.memory.recomputing import recompute
from amp.memory.reuse import release_buffers, set_pool_limit

__all__ = ["MemoryReport", "MemoryUse", "memory_optimize", "recompute", "release_buffers", "set_pool_limit"]
