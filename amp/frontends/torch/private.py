"""Every private name of PyTorch that amp uses. Whoever moves to a new release has this one file to check."""

from __future__ import annotations

import functools
import operator
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

TESTED_WITH = ("2.13", "2.14", "2.16")


def _find(name: str) -> Any:
    """So that a release which has moved a name fails at import, and not in the middle of a step."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"amp needs {name.replace(':', '.')}, which PyTorch {torch.__version__} does not have. "
            f"Upgrade amp, or install a PyTorch that it was tested with: {' or '.join(TESTED_WITH)}"
        ) from error


def _place(owner: str, attribute: str) -> tuple[Any, str]:
    """An attribute that amp replaces while a block is open."""
    _find(f"{owner}{'.' if ':' in owner else ':'}{attribute}")
    return _find(owner), attribute


# Function modes, dispatch modes and autocast.
function_mode_count = _find("torch._C:_len_torch_function_stack")
function_mode_at = _find("torch._C:_get_function_stack_at")
push_function_mode = _find("torch._C:_push_on_torch_function_stack")
pop_function_mode = _find("torch._C:_pop_torch_function_stack")
without_function_modes = _find("torch._C:DisableTorchFunction")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
without_native_autocast = _find("torch._C:_DisableAutocast")
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
AUTOCAST_ENABLED = "_enabled"  # of a `torch.autocast`
CUSTOM_FORWARD_CAST = _place("torch.amp.autocast_mode", "_cast")

# Ops.
schemas_of = _find("torch._C:_jit_get_schemas_for_operator")
Overload = _find("torch._ops:OpOverload")
OverloadPacket = _find("torch._ops:OpOverloadPacket")
HigherOrderOp = _find("torch._ops:HigherOrderOperator")
FLOP_FORMULAS = _find("torch.utils.flop_counter:flop_registry")
OPEN_PROFILER_RANGE = _find("torch:ops.profiler._record_function_enter_new")
CLOSE_PROFILER_RANGE = _find("torch:ops.profiler._record_function_exit._RecordFunction")

# Modules.
CompiledModule = _find("torch._dynamo:OptimizedModule")
compiled_original = operator.attrgetter("_orig_mod")
BatchNormBase = _find("torch.nn.modules.batchnorm:_NormBase")
ddp_parameters = operator.attrgetter("_module_parameters")
CHECKPOINT_FRAME = _place("torch.utils.checkpoint", "_CheckpointFrame")
# `register_module_forward_hook` takes a new key each time, and Dynamo would recompile for each.
HOOKS_BEFORE_FORWARD = _find("torch.nn.modules.module:_global_forward_pre_hooks")
HOOKS_AFTER_FORWARD = _find("torch.nn.modules.module:_global_forward_hooks")
HOOKS_ALSO_ON_ERROR = _find("torch.nn.modules.module:_global_forward_hooks_always_called")
_TracedModule = _find("torch.fx.experimental.proxy_tensor:_AttrProxy")

# Training.
parameters_of = operator.attrgetter("_parameters")  # of a module, by name
hooks_after_loading = operator.attrgetter("_load_state_dict_post_hooks")
_swap_impl = _find("torch._C:_swap_tensor_impl")  # `swap_tensors` refuses what DDP or a tape holds
ddp_comm_hooks = operator.attrgetter("_comm_hooks")
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"

# The tape.
at_end_of_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
next_node_number = _find("torch._C:_autograd._get_sequence_nr")
node_number = operator.methodcaller("_sequence_nr")
in_function_transform = _find("torch._C:_are_functorch_transforms_active")
function_of = operator.attrgetter("_forward_cls")  # of the node of a `torch.autograd.Function`
without_function_transforms = _find("torch._C:_DisableFuncTorch")
_is_forward_ad_enabled = _find("torch._C:_is_fwd_grad_enabled")
_will_run_node = _find("torch._C:_will_engine_execute_node")
_is_in_tls = _find("torch._C:_is_key_in_tls")
_from_tls = _find("torch._C:_get_obj_in_tls")

# Kernels.
sparse_values = operator.methodcaller("_values")
foreach_norm = _find("torch:_foreach_norm")
foreach_mul_ = _find("torch:_foreach_mul_")
check_and_unscale_ = _find("torch:_amp_foreach_non_finite_check_and_unscale_")
_scaled_mm = _find("torch:_scaled_mm")
EXTENSION_PATH: str = _find("torch._C:__file__")

# The compiler.
FakeTensorMode = _find("torch._subclasses.fake_tensor:FakeTensorMode")
TRACED_TENSORS = (
    _find("torch._subclasses.fake_tensor:FakeTensor"),
    _find("torch._subclasses.functional_tensor:FunctionalTensor"),
)
is_jit_tracing = _find("torch._C:_is_tracing")
compiles_one_higher_order_op = _find("torch._higher_order_ops.utils:_in_hop_compile")
BACKWARD_AUTOCAST = _place("torch._functorch.config", "backward_pass_autocast")
CHECKPOINT_OP = _find("torch._higher_order_ops.wrap:tag_activation_checkpoint")
with_side_effects = _find("torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer")
graph_break = _find("torch._dynamo:graph_break")
COMPILER_CALLBACK = _place("torch._dynamo.eval_frame", "_callback_from_stance")
_count_compiled_frames = _find("torch._dynamo.eval_frame:set_fullgraph_compiled_frame_count")
_Translator = _find("torch._dynamo.symbolic_convert:InstructionTranslator")
_install_guard = _find("torch._dynamo.guards:install_guard")
_SAME_OBJECT = _find("torch._dynamo.guards:GuardBuilder.ID_MATCH")
_HAS_ATTRIBUTE = _find("torch._dynamo.guards:GuardBuilder.HASATTR")
_set_strategy = _find("torch._dynamo.eval_frame:set_code_exec_strategy")
_SKIP = _find("torch._dynamo.types:FrameAction.SKIP")
_SKIP_ALL = _find("torch._dynamo.types:FrameExecStrategy")(_SKIP, _SKIP)
# From 2.16 at the latest, a compiled graph runs inside this context manager. Earlier releases lack it.
GRAPH_WITHOUT_MODES = _find("torch._dynamo.output_graph"), "temporarily_clear_torch_function_mode_stack"
_TensorVariable = _find("torch._dynamo.variables.tensor:TensorVariable")


def show_assignments_to_modes() -> None:
    """From 2.14 on, Dynamo traces `x[i] = v` past all function modes. It asks them about the method call."""
    direct = vars(_TensorVariable).get("mp_ass_subscript_impl")
    if direct is None:
        return

    def assign(tensor: Any, trace: Any, key: Any, value: Any) -> Any:
        if value is None:  # `del x[i]`
            return direct(tensor, trace, key, value)
        return tensor.call_method(trace, "__setitem__", [key, value], {})

    _TensorVariable.mp_ass_subscript_impl = assign


def only_inlined(function: Any) -> None:
    """Dynamo traces it as part of a caller that it is tracing, and never compiles it or its callees alone."""
    _set_strategy(function.__code__, _SKIP_ALL)


def excuse_fullgraph() -> None:
    """`fullgraph=True` raises if the call that is starting compiles nothing."""
    if _count_compiled_frames(-1) >= 0:  # a count that is running cannot be set
        _count_compiled_frames(1)


def current_trace() -> Any:
    """An object that lives as long as Dynamo's attempt at one frame."""
    return _Translator.current_tx()


def modules_being_traced() -> list[torch.nn.Module]:
    """The calls that Dynamo is inside, outermost first. The graph is then kept for these modules only."""
    trace = current_trace().output
    identities = [int(key.partition("@")[0]) for key in trace.current_tx.nn_module_stack if key[0].isdigit()]
    variables = [trace.side_effects.id_to_variable.get(identity) for identity in identities]
    known = [variable for variable in variables if variable is not None]
    for variable in known:
        if variable.source is not None:
            _install_guard(variable.source.make_guard(_SAME_OBJECT))
    return [variable.value for variable in known]


def traced_source(variable: str, guarded_attribute: str) -> Tensor | None:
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


def is_exporters_wrapper(module: torch.nn.Module) -> bool:
    return "_export_root" in vars(module).get("_modules", ())


def real_module(module: torch.nn.Module) -> torch.nn.Module:
    """Export stands a proxy in for each module of a model that shares one."""
    return module.get_base() if isinstance(module, _TracedModule) else module


def backward_callers_context() -> Any:
    """An accelerator's backward runs on another thread, to which PyTorch hands the caller's `Context`."""
    return _from_tls("context") if _is_in_tls("context") else None


def in_autograd_function() -> bool:
    """In its `forward`, PyTorch switches off forward-mode gradients too, which `no_grad` leaves on."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def backward_reaches(node: Any) -> bool:
    """Whether the running pass wants this node's gradient. `autograd.grad` may ask for a few only."""
    try:
        return bool(_will_run_node(node))
    except RuntimeError:  # its answer for a leaf that `autograd.grad` asks for
        return True


_is_batched_gradient = _find("torch._C:_functorch.is_legacy_batchedtensor")
_remove_batch_axis = _find("torch:_remove_batch_dim")


def whole_batch(tensor: Tensor) -> Tensor:
    """All that a tensor stands for under `torch.vmap`, or in a backward pass with batched gradients."""
    level = 0
    while _is_batched_gradient(tensor):
        level += 1
        tensor = _remove_batch_axis(tensor, level, 1, 0)
    return torch.func.debug_unwrap(tensor, recurse=True)


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def swap_contents(first: Any, second: Any) -> None:
    _swap_impl(first, second)
    if hasattr(first, "_local_tensor"):  # a DTensor's values
        first._local_tensor, second._local_tensor = second._local_tensor, first._local_tensor
        first._spec, second._spec = second._spec, first._spec


def fast_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` less its Python wrapper, which only serves torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


_Key = _find("torch._C:DispatchKey")
_KeySet = _find("torch._C:DispatchKeySet")
_keys_of = _find("torch._C:_dispatch_keys")
_dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack")
_keys_below = _find("torch._C:_dispatch_keyset_full_after")
_NO_DISPATCH = _find("torch:Tensor.__torch_dispatch__")
_NO_FUNCTION = _find("torch._C:_disabled_torch_function_impl")
_find("torch.autograd.forward_ad:_current_level")
_cpu_keys = _KeySet(_Key.CPU).add(_Key.AutocastCPU)
_PLAIN_KEYS = {  # of a tensor from inference mode, and of any other
    _cpu_keys.raw_repr(),
    _cpu_keys.add(_Key.AutogradCPU).add(_Key.ADInplaceOrView).raw_repr(),
}


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether it lies in CPU memory as its strides say: not sparse, nested, batched or lazily negated."""
    return _keys_of(tensor).raw_repr() in _PLAIN_KEYS


def runs_its_own_ops(kind: Any) -> bool:
    """Whether a tensor subclass takes over both functions and kernels, as quantised weights do."""
    return kind.__torch_function__ is not _NO_FUNCTION and kind.__torch_dispatch__ is not _NO_DISPATCH


def run_kernel(op: Any, operand: Tensor, mode: AbstractContextManager[Any], args: Any, kwargs: Any) -> Any:
    """From inside a dispatch mode: the op's kernel for the operand's device, with the mode on again."""
    keys = _keys_of(operand) & _keys_below(_Key.Python)
    with mode:
        return op.redispatch(keys, *args, **kwargs)


def is_watched() -> bool:
    """Whether something must see each op: a dispatch mode, a tracer, torch.func or forward-mode AD."""
    return bool(
        _dispatch_mode_count()
        or is_jit_tracing()
        or in_function_transform()
        or torch.autograd.forward_ad._current_level >= 0
    )


def scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The fp8 product, of a row-major and a column-major matrix. Its partial sums are promoted to fp32."""
    return _scaled_mm(left, right, left_scale, right_scale, bias=bias, out_dtype=dtype)  # type: ignore[no-any-return]
