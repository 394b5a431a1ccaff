"""`apply`: a policy that belongs to a model, and goes wherever the model or a part of it goes."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from amp.casting.context import as_policy, auto_cast, is_being_traced
from amp.frontends.groups import MODELS, as_module
from amp.frontends.paths import ORIGINAL, Paths
from amp.frontends.protocol import frontend_of
from amp.policy import active, entries
from amp.policy.active import Region
from amp.policy.policy import Policy
from amp.support.files import PathLike
from amp.support.resumable import is_resumable, wrap
from amp.support.warnings import UnusedPolicyWarning, warn

Model = TypeVar("Model")
_REPLICATE = "_replicate_for_data_parallel"  # a method of PyTorch's modules


class _ApplyToken:
    """A unique object that identifies one call of `apply`."""


class _ModelBlock(auto_cast):
    """The `auto_cast` block that a call of one module enters, unless its model is running already."""

    binding: _ApplyToken | None = None
    path = ""  # of the module
    own_entries: frozenset[str] = frozenset()  # those that name only modules inside it
    waits = False  # for the first call of a module, so that a method which only edits weights stays exact

    def __init__(self, model: Any, policy: Policy) -> None:
        super().__init__(policy=policy, model=model)
        self.binding = _ApplyToken()
        self._saw_op = True

    def variant(self, **changes: Any) -> _ModelBlock:
        """Return a copy for code that may run few of the model's ops, or none.

        It shares the matched entries."""
        block = copy.copy(self)
        vars(block).update(changes, _ran_recipe=True)
        return block

    def _open(self, outer: Region | None) -> Region:
        region = super()._open(outer)
        if outer is not None and not outer.bindings:  # this block answers for the entries that both have
            outer.matched |= self.policy.scoped_entries
        region.bindings += (self.binding,)
        region.model_path, region.due = self.path, self.own_entries
        if self.waits and (outer is None or outer.policy is None):
            region.waiting, region.policy = region.policy, None
        return region


def joins(region: Region | None, binding: object, own_entries: frozenset[str], waits: bool) -> bool:
    """Return True if a call runs in the region as it is: its model's own, one that is off, or a replay's."""
    if region is None:
        return False
    if binding not in region.bindings:
        return region.low_dtype is None or region.imposed is not None
    if not waits and region.bindings[-1] is binding and region.model_path is not None:
        region.wake()
        region.due |= own_entries if region.policy and own_entries <= region.policy.scoped_entries else set()
    return True


class BoundMethod:
    """A module's method under its policy. Unlike a closure, it survives copies and pickles of the module."""

    def __init__(self, block: _ModelBlock, name: str, replaced: Callable[..., Any] | None) -> None:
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
        """Return the code of the original method, from which exporters read the names of the arguments."""
        return inspect.unwrap(self).__code__

    @property
    def forward(self) -> types.MethodType:
        """Return this as a plain method. Dynamo would compile a graph for each layer that holds an object."""
        call = functools.wraps(type(self.block.model).forward)(lambda bound, /, *a, **k: bound(*a, **k))
        call.__name__ = "forward"  # by which a pickle finds it
        return types.MethodType(call, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self.block
        if is_being_traced():
            from amp.casting.compiled import joins_traced

            has_joined = joins_traced(block.binding, block.own_entries, block.waits)
        else:
            has_joined = joins(active.current.get(), block.binding, block.own_entries, block.waits)
        if has_joined:
            return self.__wrapped__(*args, **kwargs)
        with block._entrance():
            return self.__wrapped__(*args, **kwargs)


class _BoundResumable(BoundMethod):
    """A `BoundMethod` for a generator or a coroutine, whose body runs after the call has returned."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        region = active.current.get()
        is_off = region is not None and region.low_dtype is None
        return (self.__wrapped__ if is_off else wrap(self.__wrapped__, self.block))(*args, **kwargs)


def _bound(attribute: Any) -> BoundMethod | None:
    """Return the `BoundMethod` behind a module's attribute, if there is one."""
    found = getattr(attribute, "__self__", attribute)
    return found if isinstance(found, BoundMethod) else None


def _methods(kind: type) -> dict[str, Callable[..., Any]]:
    """Return `forward`, and the methods that the user's classes add to those of the framework."""
    frameworks = [each for each in kind.__mro__ if each.__module__.startswith(("torch.", "paddle.", "amp."))]
    inherited = {name for each in frameworks for name in vars(each)} - {"forward"}
    names = [name for name in dir(kind) if name not in inherited and not name.endswith("__")]
    return {name: found for name in names if inspect.isfunction(found := inspect.getattr_static(kind, name))}


def _bind(module: Any, block: _ModelBlock | None) -> None:
    """Make the module's methods enter the block, or with None give it its own methods back."""
    attributes = vars(module)
    attributes.pop(_REPLICATE, None)
    if block and hasattr(module, _REPLICATE):
        attributes[_REPLICATE] = functools.partial(_replicate, module)
    waiting = block and block.variant(waits=True, own_entries=frozenset())
    for name, method in _methods(type(module)).items():
        found = attributes.pop(name, None)
        own = bound.replaced if (bound := _bound(found)) else found
        if block and waiting and (own is None or callable(own)):
            kind = _BoundResumable if is_resumable(method) else BoundMethod
            bound = kind(block if name == "forward" else waiting, name, own)
            attributes[name] = bound.forward if name == "forward" and block.path and own is None else bound
        elif own is not None:
            attributes[name] = own


def _replicate(module: Any) -> Any:
    """Return a replica for `nn.DataParallel`. PyTorch's copies `vars`, and so would run the original."""
    replica = getattr(type(module), _REPLICATE)(module)
    attributes = vars(replica)
    del attributes[_REPLICATE]
    attributes[ORIGINAL] = module
    for name, found in list(attributes.items()):
        if (bound := _bound(found)) is not None:
            own = bound.replaced or getattr(type(replica), name).__get__(replica)
            attributes[name] = type(bound)(bound.block, name, own)
    return replica


def _is_inside(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def apply(model: Model, policy: Policy | PathLike | None) -> Model:
    """Bind a `Policy`, or a policy file, to a module of PyTorch, Paddle or `amp.nn`, and return the module.

    It and its parts then run under the policy with no `with` block, also when copied, compiled or exported.
    The state dict does not change. Another policy takes the place of the first, and None undoes it.
    For a dict or list of modules, or a pipeline that holds them, paths start with the key or attribute.
    """
    if (whole := as_module(model)) is None:
        raise TypeError(f"apply takes {MODELS}, not {type(model).__name__}")
    root = frontend_of(whole).unwrap(whole)
    block = None if policy is None else _ModelBlock(root, as_policy(policy))
    modules = Paths(root).modules
    named = {}  # the paths that each scoped entry covers
    for entry in sorted(block.policy.scoped_entries) if block else ():
        if paths := [path for path, _ in modules if entries.covers(entries.split(entry)[1], path)]:
            named[entry] = paths
        elif block:
            warn(
                f"the list entry {entry!r} matches no module. Paths are those of the model's named_modules()",
                UnusedPolicyWarning,
            )
            block._matched.add(entry)
    # What computes a parametrized weight is no part to call: outside a forward pass it stays exact.
    members = [] if whole is model else [path for path, _ in modules if "." not in path]
    independent = [
        path
        for path, each in modules[1:]
        if (policy_of(each) and path not in members) or path.endswith("parametrizations")
    ]
    for path, module in modules[1:]:
        if not any(_is_inside(path, each) for each in independent):
            own = frozenset(entry for entry in named if all(_is_inside(each, path) for each in named[entry]))
            _bind(module, block and block.variant(model=module, path=path, own_entries=own))
    if block:
        block.own_entries = frozenset(named)
    _bind(root, block)
    return model


def block_of(module: Any) -> _ModelBlock | None:
    """Return the block that `apply` has given the module, as a model or as a part of one."""
    bound = _bound(vars(module).get("forward"))
    return None if bound is None else bound.block


def policy_of(model: Any) -> Policy | None:
    """Return what `apply` has bound to this very module, and not to one that it is a part of."""
    block = block_of(model)
    return block.policy if block and not block.path else None
