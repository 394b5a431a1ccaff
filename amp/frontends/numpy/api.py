"""The ops as `amp` publishes them: loaded together with `Array`, which they may return.

`Array` is built on the ops, so they cannot import it themselves. The package's `__init__` must not either,
or two threads that first use different modules of it could deadlock.
"""

from amp.frontends.numpy.array.ndarray import Array as Array
from amp.frontends.numpy.ops import *  # noqa: F403
