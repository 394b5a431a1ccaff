"""`Module`: a tree of parameters and buffers with a forward pass."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from amp import kernels
from amp.frontends import paths
from amp.frontends.masters import with_master
from amp.frontends.numpy import tape
from amp.frontends.numpy.frontend import Member
from amp.frontends.numpy.tensor import Parameter, Tensor
from amp.frontends.protocol import Kind, same_values, stored_array
from amp.frontends.weights import UPDATES, require_ties_kept, warn_of_overflow
from amp.primitives import histories
from amp.support.blocks import assigned
from amp.support.dtypes import FLOATS, LOW, DType, NDArray, as_float_dtype
from amp.support.nests import dotted
from amp.support.warnings import InputWarning, warn_once


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict` found only in the model, and only in the state."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Member):
    """Parameters, buffers and submodules are found among the attributes, in the order they were set."""

    _kind = Kind.MODULE
    training = True
    is_norm_layer = False  # `decorate` keeps such a layer in fp32
    save_dtype: DType | None = None
    weight_dtype: DType | None = None  # the dtype that decorated weights compute in
    # Runs `forward` in place of a plain call; `memory_optimize` sets it to recompute.
    call_through: Callable[..., Any] | None = None
    _buffers: Mapping[str, bool] = {}  # each buffer's name, and whether it is saved

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and not isinstance(value, Parameter):
            if isinstance(vars(self).get(name), Parameter):
                raise TypeError(
                    f"{name} is a parameter, and would no longer be trained or saved as a "
                    f"{type(value).__name__}; assign an amp.nn.Parameter, or set {name}.data"
                )
            if name in self._buffers and not isinstance(value, Tensor):
                value = Tensor(value)
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the result. Call the module and not this method, so that scoped entries see its path."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame, through = paths.Frame(self, paths.running.get(), not tape.recording.get()), self.call_through
        with assigned(paths.running, frame):
            result = through(self.forward, *args, **kwargs) if through else self.forward(*args, **kwargs)
        paths.report_result(frame, result)
        return result

    def unwrapped(self) -> Module:
        """Return this module, or for a wrapper the module inside, so that paths leave the wrapper out."""
        return self

    def register_buffer(self, name: str, value: Any, persistent: bool = True) -> None:
        """Add state that has no gradient. Only a persistent buffer is in `state_dict()`."""
        setattr(self, name, value if value is None or isinstance(value, Tensor) else Tensor(value))
        self._buffers = {**self._buffers, name: persistent}

    def add_module(self, name: str, module: Module) -> None:
        """Make `module` the attribute `name`."""
        if not isinstance(module, Module):
            raise TypeError(f"expected a Module, not {type(module).__name__}")
        setattr(self, name, module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the direct submodules with their names."""
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator[Module]:
        """Yield the direct submodules."""
        return (child for _, child in self.named_children())

    def _walk(self, prefix: str) -> Iterator[tuple[str, Module]]:
        """Yield this module and all below it with their paths. A shared one comes once for each path."""
        module = self.unwrapped()
        yield prefix, module
        for name, child in module.named_children():
            yield from child._walk(dotted(prefix, name))

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield every parameter and buffer under each of its names, with whether it is saved."""
        for path, module in self._walk(""):
            attributes = vars(module)
            yield from (
                (dotted(path, name), each, True)
                for name, each in attributes.items()
                if isinstance(each, Parameter)
            )
            for name, saved in module._buffers.items():
                if attributes.get(name) is not None:
                    yield dotted(path, name), attributes[name], saved

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Yield this module and all below it, each once, with their dotted paths."""
        return _without_repeats(self._walk(""))

    def modules(self) -> Iterator[Module]:
        """Yield this module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters here and below, each once, with their dotted paths."""
        named = [(name, each) for name, each, _ in self._tensors() if isinstance(each, Parameter)]
        self._warn_of_unregistered({id(each) for _, each in named})
        return _without_repeats(named)

    def _warn_of_unregistered(self, found: set[int]) -> None:
        """Warn if a plain list, tuple or dict holds parameters whose ids are not in `found`."""
        for _, module in self._walk(""):
            for name, value in vars(module).items():
                if type(value) in (list, tuple, dict) and not found.issuperset(
                    map(id, _parameters_in(value))
                ):
                    warn_once(
                        f"{type(module).__name__}.{name} is a plain {type(value).__name__}, so its "
                        "parameters are neither trained nor saved; use amp.nn.ModuleList or attributes",
                        InputWarning,
                    )

    def parameters(self) -> Iterator[Parameter]:
        """Yield the parameters here and below, each once."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers here and below, with their dotted paths."""
        return _without_repeats(
            (name, each) for name, each, _ in self._tensors() if not isinstance(each, Parameter)
        )

    def buffers(self) -> Iterator[Tensor]:
        """Yield the buffers here and below."""
        return (buffer for _, buffer in self.named_buffers())

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and below, which dropout and batch norm follow."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, as `train(False)` does."""
        return self.train(False)

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module below this one, and then on this one."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every gradient, or with `set_to_none=False` zero them in place."""
        for parameter in self.parameters():
            parameter.clear_grad(set_to_none)

    def to(self, dtype: object) -> Self:
        """Convert every float parameter and buffer, which undoes `decorate`. For O2 use `amp.decorate`."""
        target = as_float_dtype(dtype)
        for _, tensor, _ in self._tensors():
            if tensor.dtype in FLOATS:
                tensor._array, tensor.grad = kernels.copy(tensor.numpy(), target), None
                if isinstance(tensor, Parameter):
                    tensor.master_grad = False
                    vars(tensor).pop(UPDATES, None)
        return self

    def state_dict(self) -> dict[str, NDArray]:
        """Return copies of the parameters and buffers as plain arrays, under PyTorch's keys."""
        dtype = self.save_dtype or self.unwrapped().save_dtype
        return {
            name: kernels.copy(each.numpy(), dtype) if dtype and each.dtype in FLOATS else each.numpy().copy()
            for name, each, saved in self._tensors()
            if saved
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy arrays, or tensors of any front end, into the module. A bad state changes nothing."""
        own = {name: tensor for name, tensor, saved in self._tensors() if saved}
        found = IncompatibleKeys(
            [key for key in own if key not in state_dict], [key for key in state_dict if key not in own]
        )
        if strict and (found.missing_keys or found.unexpected_keys):
            raise ValueError(
                f"the state does not fit this model: it lacks {found.missing_keys[:5]} and has "
                f"{found.unexpected_keys[:5]} too many; pass strict=False to load the rest"
            )
        arrays = {key: stored_array(state_dict[key], key) for key in own if key in state_dict}
        for key, array in arrays.items():
            if array.shape != own[key].shape:
                raise ValueError(
                    f"{key} has shape {array.shape} in the state, but {own[key].shape} in the model"
                )
        require_ties_kept(own.items(), arrays, same_values)

        def computed_in(tensor: Tensor) -> DType | None:
            return self.unwrapped().weight_dtype if hasattr(tensor, UPDATES) else tensor.dtype

        for dtype in LOW:
            narrowed = [key for key, array in arrays.items() if computed_in(own[key]) == dtype != array.dtype]
            overflowing = [
                key for key in narrowed if not kernels.all_finite([kernels.cast(arrays[key], dtype)])
            ]
            warn_of_overflow(overflowing, dtype.name)
        with tape.no_grad():
            for key, array in arrays.items():
                own[key].copy_(with_master(own[key], array))
        histories.forget(own[key] for key in arrays)
        return found

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows for a module without children."""
        settings = {
            name: each for name, each in vars(self).items() if isinstance(each, int | float | str | tuple)
        }
        return ", ".join(f"{name}={each!r}" for name, each in settings.items() if name != "training")

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self.named_children())
        inside = "\n" + textwrap.indent(children, "  ") if children else self.extra_repr()
        return f"{type(self).__name__}({inside})"


Member.container_class = Module


def _parameters_in(collection: Any) -> Iterator[Tensor]:
    """Yield the parameters among the first items of a list, tuple or dict.

    A long collection, such as a vocabulary, is not worth a full scan."""
    for item in itertools.islice(collection.values() if type(collection) is dict else collection, 8):
        if isinstance(item, Parameter):
            yield item
        elif isinstance(item, Module):
            yield from (each for _, each, _ in item._tensors() if isinstance(each, Parameter))


def _without_repeats(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield each object once, under the first of its names."""
    seen: set[int] = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item
