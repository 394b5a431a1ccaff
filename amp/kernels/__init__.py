"""Tuned CPU code over raw arrays. It knows no policy and no tape, and checks no indices.

The kernels of `api` are attributes of this package. They load on first use, since importing Numba takes
longer than importing everything else.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from amp.kernels import forking

if TYPE_CHECKING:
    from amp.kernels.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # `from amp.kernels import memory` asks here first, and must fall through to the submodule.
        if not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}") is None:
            with forking.loading:
                api = importlib.import_module(f"{__name__}.api")
            if hasattr(api, name):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
