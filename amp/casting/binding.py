"""`apply`: a policy that belongs to a model, and goes wherever the model goes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from amp.casting.context import as_policy, auto_cast
from amp.frontends.paths import paths_under
from amp.frontends.protocol import frontend_of
from amp.policy import Policy, entries
from amp.policy.active import Region
from amp.support.files import PathLike
from amp.support.foreign import refuse_paddle
from amp.support.messages import warn
from amp.support.resumable import is_resumable, wrap

Model = TypeVar("Model")

# Methods that look after the weights, such as peft's `merge_and_unload`, whose arithmetic must stay exact.
_HOUSEKEEPING = (
    "_", "save", "load", "push_", "init_", "initialize_", "post_init", "reset_", "resize_", "tie_", "prune_",
    "merge_", "unmerge_", "unload", "add_", "delete_", "set_", "enable_", "disable_", "configure_",
)  # fmt: skip


class _ModelBlock(auto_cast):
    """Any one method may run few of the model's ops, or none."""

    def __init__(self, model: Any, policy: Policy) -> None:
        super().__init__(policy=policy, model=model)
        self._matched.update(policy.scoped_entries)
        self._saw_op = True

    def _open(self, outer: Region | None) -> Region:
        if outer is not None and self.policy.scoped_entries:  # this block answers for those that both have
            outer.matched |= self.policy.scoped_entries
        return super()._open(outer)


class BoundMethod:
    """A model's method under its policy. Unlike a closure, it survives copies and pickles of the model."""

    def __init__(self, block: auto_cast, name: str, replaced: Callable[..., Any] | None) -> None:
        self.block = block
        self.__name__ = name
        self.replaced = replaced  # what another library had put on the instance

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        model = self.block.model
        return getattr(type(model), self.__name__).__get__(model)  # type: ignore[no-any-return]

    @property
    def __code__(self) -> Any:
        """Exporters read the names of the arguments from it."""
        return inspect.unwrap(self).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.block._entrance():
            return self.__wrapped__(*args, **kwargs)


class _BoundResumable(BoundMethod):
    """A generator or a coroutine, which runs after the call has returned."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return wrap(self.__wrapped__, self.block)(*args, **kwargs)


def _computing_methods(model: Any) -> dict[str, Callable[..., Any]]:
    """`forward`, and the public methods that its classes add to those of every module."""
    base = next(kind for kind in type(model).__mro__[::-1] if "named_modules" in vars(kind))
    names = [name for name in dir(type(model)) if name == "forward" or not hasattr(base, name)]
    found = {name: inspect.getattr_static(type(model), name) for name in names}
    return {
        name: method
        for name, method in found.items()
        if inspect.isfunction(method) and not name.startswith(_HOUSEKEEPING)
    }


def _warn_of_stray_entries(model: Any, policy: Policy) -> None:
    paths = set(paths_under(model).values())
    for entry in sorted(policy.scoped_entries):
        if not entries.covers_any(entries.split(entry)[1], paths):
            warn(
                f"the list entry {entry!r} matches no module. Paths are those of the model's named_modules()"
            )


def apply(model: Model, policy: Policy | PathLike | None) -> Model:
    """Bind a `Policy`, or a policy file, to a module of PyTorch or `amp.nn`, and return the module.

    Its methods then run under the policy with no `with` block, also when it is copied, compiled or exported.
    The state dict does not change. Another policy takes the place of the first, and None undoes it.
    """
    refuse_paddle(model)
    if not hasattr(model, "named_modules"):
        raise TypeError(f"apply takes a module of amp.nn or PyTorch, not {type(model).__name__}")
    module = frontend_of(model).unwrap(model)
    block = None if policy is None else _ModelBlock(module, as_policy(policy))
    if block is not None:
        _warn_of_stray_entries(module, block.policy)
    attributes = vars(module)
    for name, method in _computing_methods(module).items():
        found = attributes.pop(name, None)
        own = found.replaced if isinstance(found, BoundMethod) else found
        if block is not None and (own is None or callable(own)):
            attributes[name] = (_BoundResumable if is_resumable(method) else BoundMethod)(block, name, own)
        elif own is not None:
            attributes[name] = own
    return model


def policy_of(model: Any) -> Policy | None:
    """What `apply` has bound to it."""
    forward = vars(model).get("forward")
    return forward.block.policy if isinstance(forward, BoundMethod) else None
