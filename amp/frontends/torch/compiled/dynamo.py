"""Every private name of PyTorch's compiler that amp uses. Importing this file imports Dynamo."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.features import COMPILER
from amp.frontends.torch.private import owner_of
from amp.support.blocks import Undos
from amp.support.patches import Patch

_find = COMPILER.find
FakeTensorMode = _find("torch._subclasses.fake_tensor:FakeTensorMode")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
CHECKPOINT_OP = _find("torch._higher_order_ops.wrap:tag_activation_checkpoint")
with_side_effects = _find("torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer")
graph_break = _find("torch._dynamo:graph_break")
CALLBACK = COMPILER.find_patchable("torch._dynamo.eval_frame", "_callback_from_stance")
FUNCTION_OF_MODE = COMPILER.find_patchable("torch._dynamo.variables.torch_function", "get_torch_function_fn")
_variable_of = _find("torch._dynamo.variables.base:VariableTracker.build")
_Translator = _find("torch._dynamo.symbolic_convert:InstructionTranslator")
_install_guard = _find("torch._dynamo.guards:install_guard")
_SAME_OBJECT = _find("torch._dynamo.guards:GuardBuilder.ID_MATCH")
_HAS_ATTRIBUTE = _find("torch._dynamo.guards:GuardBuilder.HASATTR")
_TensorVariable = _find("torch._dynamo.variables.tensor:TensorVariable")
_SkipFrame = _find("torch._dynamo.exc:SkipFrame")
_config = _find("torch._dynamo:config")
redispatch_function = _find("torch.overrides:redispatch_function")
_FRAME_COUNT = "set_fullgraph_compiled_frame_count"
_find(f"torch._dynamo.eval_frame:{_FRAME_COUNT}")
_find("torch._higher_order_ops.utils:_in_hop_compile")
# Without these two, compiled code still runs eagerly for an observer, and so does a higher-order op.
_count_compiled_frames = getattr(CALLBACK[0], _FRAME_COUNT, None)
_in_hop_compile = getattr(torch._higher_order_ops.utils, "_in_hop_compile", None)
_assign_directly: Any = vars(_TensorVariable).get("mp_ass_subscript_impl")
# From 2.16 at the latest, a compiled graph runs inside this context manager.
_output_graph = sys.modules.get("torch._dynamo.output_graph")
GRAPH_WITHOUT_MODES = _output_graph, "temporarily_clear_torch_function_mode_stack"


def _assign_through_modes(tensor: Any, trace: Any, key: Any, value: Any) -> Any:
    """Trace `x[i] = v` as a method call. From 2.14 on, Dynamo would trace it past all function modes."""
    if value is None:  # `del x[i]`
        return _assign_directly(tensor, trace, key, value)
    return tensor.call_method(trace, "__setitem__", [key, value], {})


PATCHES: list[Patch] = []
if _assign_directly is not None:
    PATCHES.append((_TensorVariable, "mp_ass_subscript_impl", _assign_through_modes))


def traced_attribute(trace: Any, variable: Any, name: str) -> Any:
    """Return Dynamo's stand-in for an attribute of the object that `variable` stands for."""
    return _variable_of(trace, getattr).call_function(trace, [variable, _variable_of(trace, name)], {})


def compiles_one_higher_order_op() -> bool:
    """Return True while PyTorch compiles a higher-order op, such as `cond`, that eager code has called."""
    if _in_hop_compile is not None:
        return bool(_in_hop_compile())
    return bool(_config.allow_empty_graphs)  # which older releases set for just that


def excuse_fullgraph() -> None:
    """Keep `fullgraph=True` from raising because the call that is starting compiles nothing."""
    if _count_compiled_frames is not None and _count_compiled_frames(-1) >= 0:  # a running count is fixed
        _count_compiled_frames(1)


def leave_frame_to_python() -> None:
    """Give up the frame that is being traced. What it calls is still compiled."""
    raise _SkipFrame("amp run enters this torch.autocast region outside the graph")


def current_trace() -> Any:
    """Return an object that lives as long as Dynamo's attempt at one frame."""
    return _Translator.current_tx()


def undos_of_trace() -> Undos:
    """Return undos that run when Dynamo's attempt at the current frame ends, however it ends."""
    undos = Undos()
    current_trace().output.add_cleanup_hook(undos.run)
    return undos


def guard_traced_modules() -> list[torch.nn.Module]:
    """Return the modules whose calls Dynamo is inside, outermost first.

    The graph is then kept for these modules only."""
    trace = current_trace().output
    identities = [int(key.partition("@")[0]) for key in trace.current_tx.nn_module_stack if key[0].isdigit()]
    variables = [trace.side_effects.id_to_variable.get(identity) for identity in identities]
    known = [variable for variable in variables if variable is not None]
    for variable in known:
        if variable.source is not None:
            _install_guard(variable.source.make_guard(_SAME_OBJECT))
    return [variable.value for variable in known]


def guard_input_behind(variable: str, guarded_attribute: str) -> Tensor | None:
    """Return the real input that a local of the traced function holds, or is a view of, if any.

    The graph is then kept only for inputs that have or lack the attribute as this one does."""
    trace = current_trace().output
    fake = owner_of(trace.current_tx.symbolic_locals[variable].as_proxy().node.meta["example_value"])
    for real in trace.side_effects.keepalive:
        known = trace.side_effects.id_to_variable.get(id(real)) if isinstance(real, Tensor) else None
        if known is not None and known.as_proxy().node.meta.get("example_value") is fake:
            _install_guard(known.source.make_guard(functools.partial(_HAS_ATTRIBUTE, attr=guarded_attribute)))
            return real  # type: ignore[no-any-return]
    return None
