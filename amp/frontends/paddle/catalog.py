"""What each of Paddle's built-in functions is to amp, from `ops.toml` and the vocabulary."""

from __future__ import annotations

import sys
import tomllib
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from amp.frontends.events import no_interception
from amp.policy.vocabulary import lookup

FACTS = tomllib.loads(Path(__file__).with_name("ops.toml").read_text("utf-8"))
_ATTENTION = sys.modules["paddle.nn.functional.flash_attention"]._math_attention
COPIES = [getattr(paddle.Tensor, name, None) or getattr(paddle._C_ops, name) for name in FACTS["copying"]]
_POOLS = ("pool2d", "pool3d")


class Builtin(NamedTuple):
    """A function that Paddle implements in C++, or that stands for one."""

    function: Callable[..., Any]
    name: str  # without the `_` of an in-place form
    in_place: bool

    def op(self, args: Sequence[Any]) -> str:
        """Return amp's name for a call. Paddle has one built-in for all kinds of pooling."""
        if self.name in _POOLS:
            adaptive = "adaptive_" * (len(args) > 9 and args[9] is True)
            return f"{adaptive}{'max' if 'max' in map(str, args[7:8]) else 'avg'}_pool2d"
        name: str = FACTS["names"].get(self.name) or next(iter(lookup(self.name)), self.name)
        return name


def builtins() -> Iterator[Builtin]:
    """Yield every function that amp intercepts."""
    for owner in (paddle._C_ops, paddle._legacy_C_ops):
        for full, function in vars(owner).items():
            name = full.removesuffix("_")
            is_op = (hasattr(owner, name) or full in FACTS["in_place"]) and name not in FACTS["untouched"]
            if is_op and isinstance(function, types.BuiltinFunctionType) and not name.startswith("sparse_"):
                yield Builtin(function, name, name != full)
    for name in FACTS["names"]:
        if isinstance(method := vars(paddle.Tensor).get(name), types.MethodDescriptorType):
            yield Builtin(method, name, name in FACTS["in_place"])
    # Where a CPU builds attention of other ops, a device has one kernel.
    yield Builtin(no_interception(_ATTENTION), "attention", False)
