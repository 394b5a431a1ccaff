"""Every private name of PyTorch that eager code uses. Those of the compiler are in `compiled/dynamo.py`.

Each name belongs to a feature. If a release lacks it, using that feature raises, and all else works.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.features import (
    CHECKPOINTS,
    COMPILER,
    INTERCEPTION,
    KERNELS,
    NATIVE_PRODUCTS,
    OBSERVERS,
    ONNX,
    SCALER,
    SCRIPTS,
    WEIGHT_CASTS,
    WEIGHTS,
    WIDE_GRADIENTS,
)

# Function modes, dispatch modes and autocast.
function_mode_count = INTERCEPTION.find("torch._C:_len_torch_function_stack")
function_mode_at = INTERCEPTION.find("torch._C:_get_function_stack_at")
push_function_mode = INTERCEPTION.find("torch._C:_push_on_torch_function_stack")
pop_function_mode = INTERCEPTION.find("torch._C:_pop_torch_function_stack")
without_function_modes = INTERCEPTION.find("torch._C:DisableTorchFunction")
without_native_autocast = INTERCEPTION.find("torch._C:_DisableAutocast")
keeping_versions = INTERCEPTION.find("torch.autograd:_unsafe_preserve_version_counter")  # of these tensors
without_dispatch_modes = CHECKPOINTS.find("torch.utils._python_dispatch:_disable_current_modes")
DispatchMode = OBSERVERS.find("torch.utils._python_dispatch:TorchDispatchMode")
_dispatch_mode_count = INTERCEPTION.find("torch._C:_len_torch_dispatch_stack")
_NO_DISPATCH = INTERCEPTION.find("torch:Tensor.__torch_dispatch__")
_NO_FUNCTION = INTERCEPTION.find("torch._C:_disabled_torch_function_impl")
AUTOCAST_ENABLED = "_enabled"  # of a `torch.autocast`
CUSTOM_FORWARD_CAST = INTERCEPTION.find_patchable("torch.amp.autocast_mode", "_cast")
# These are public, but releases before 2.9 may lack them.
INTERCEPTION.find("torch:accelerator")
INTERCEPTION.find("torch.compiler:is_exporting")
INTERCEPTION.find("torch.func:debug_unwrap")

# Ops.
schemas_of = INTERCEPTION.find("torch._C:_jit_get_schemas_for_operator")
Overload = INTERCEPTION.find("torch._ops:OpOverload")
OverloadPacket = INTERCEPTION.find("torch._ops:OpOverloadPacket")
HigherOrderOp = INTERCEPTION.find("torch._ops:HigherOrderOperator")
FLOP_FORMULAS = OBSERVERS.find("torch.utils.flop_counter:flop_registry")
OPEN_PROFILER_RANGE = INTERCEPTION.find("torch:ops.profiler._record_function_enter_new")
CLOSE_PROFILER_RANGE = INTERCEPTION.find("torch:ops.profiler._record_function_exit._RecordFunction")

# Modules.
BatchNormBase = WEIGHTS.find("torch.nn.modules.batchnorm:_NormBase")
children_of = operator.attrgetter("_modules")  # by name
CALL_OF_MODULE = "_call_impl"
call_module = INTERCEPTION.find(f"torch.nn:Module.{CALL_OF_MODULE}")
ddp_parameters = operator.attrgetter("_module_parameters")
CHECKPOINT_FRAME = CHECKPOINTS.find_patchable("torch.utils.checkpoint", "_CheckpointFrame")
# `register_module_forward_hook` takes a new key each time, and Dynamo would recompile for each.
HOOKS_BEFORE_FORWARD = INTERCEPTION.find("torch.nn.modules.module:_global_forward_pre_hooks")
HOOKS_AFTER_FORWARD = INTERCEPTION.find("torch.nn.modules.module:_global_forward_hooks")
HOOKS_ALSO_ON_ERROR = INTERCEPTION.find("torch.nn.modules.module:_global_forward_hooks_always_called")

# Training.
parameters_of = operator.attrgetter("_parameters")  # of a module, by name
hooks_after_loading = operator.attrgetter("_load_state_dict_post_hooks")
_swap_impl = WEIGHTS.find("torch._C:_swap_tensor_impl")  # `swap_tensors` refuses what DDP or a tape holds
ddp_comm_hooks = operator.attrgetter("_comm_hooks")
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"
SKIPS_ON_DEVICE = "_step_supports_amp_scaling"  # of an optimizer that reads its attribute `found_inf`
WIDE_GRADIENTS.find("torch:Tensor.grad_dtype")  # public, but not in 2.9

# Telling whether a weight has changed.
version_of = operator.attrgetter("_version")
has_storage = WEIGHT_CASTS.find("torch._C:_has_storage")
storage_address = WEIGHT_CASTS.find("torch._C:_storage_address")
storage_users = WEIGHT_CASTS.find("torch._C:_storage_Use_Count")
_saved_tensor_hooks = WEIGHT_CASTS.find("torch._C:_autograd._top_saved_tensors_default_hooks")
_proxy_mode = WEIGHT_CASTS.find("torch.fx.experimental.proxy_tensor:get_proxy_mode")

# The tape.
at_end_of_backward = SCALER.find("torch.autograd:Variable._execution_engine.queue_callback")
RUN_BACKWARD = SCRIPTS.find_patchable("torch.autograd", "_engine_run_backward")  # of `backward` and `grad`
# What a collective returns, for a result that a future holds. A build without ranks lacks it.
work_of: Any = getattr(getattr(torch._C, "_distributed_c10d", None), "_create_work_from_future", None)
_backward_pass_number = SCRIPTS.find("torch._C:_current_graph_task_id")
next_node_number = OBSERVERS.find("torch._C:_autograd._get_sequence_nr")
node_number = operator.methodcaller("_sequence_nr")
in_function_transform = INTERCEPTION.find("torch._C:_are_functorch_transforms_active")
function_of = operator.attrgetter("_forward_cls")  # of the node of a `torch.autograd.Function`
without_function_transforms = OBSERVERS.find("torch._C:_DisableFuncTorch")
_is_batched_gradient = OBSERVERS.find("torch._C:_functorch.is_legacy_batchedtensor")
_remove_batch_axis = OBSERVERS.find("torch:_remove_batch_dim")
_is_forward_ad_enabled = INTERCEPTION.find("torch._C:_is_fwd_grad_enabled")
INTERCEPTION.find("torch.autograd.forward_ad:_current_level")
_will_run_node = KERNELS.find("torch._C:_will_engine_execute_node")

# Kernels.
allows_fused_attention = KERNELS.find("torch._C:_get_flash_sdp_enabled")
sparse_values = operator.methodcaller("_values")
foreach_norm = SCALER.find("torch:_foreach_norm")
foreach_mul_ = SCALER.find("torch:_foreach_mul_")
foreach_copy_ = WEIGHTS.find("torch:_foreach_copy_")
check_and_unscale_ = SCALER.find("torch:_amp_foreach_non_finite_check_and_unscale_")
update_scale_ = SCALER.find("torch:_amp_update_scale_")
_scaled_mm = NATIVE_PRODUCTS.find("torch:_scaled_mm")
_Key = KERNELS.find("torch._C:DispatchKey")
_KeySet = KERNELS.find("torch._C:DispatchKeySet")
_keys_of = KERNELS.find("torch._C:_dispatch_keys")
_keys_below = OBSERVERS.find("torch._C:_dispatch_keyset_full_after")
EXTENSION_PATH: str = torch._C.__file__

# What eager code must know of tracing. None of these imports Dynamo.
is_jit_tracing = INTERCEPTION.find("torch._C:_is_tracing")
EXPORTING = INTERCEPTION.find_patchable("torch.compiler", "_is_exporting_flag")  # behind `is_exporting`
exported_leaves = ONNX.find("torch.utils._pytree:tree_leaves")  # it opens the classes that the exporter knows
FakeTensor = INTERCEPTION.find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = INTERCEPTION.find("torch._subclasses.functional_tensor:FunctionalTensor")
_TracedModule = INTERCEPTION.find("torch.fx.experimental.proxy_tensor:_AttrProxy")
BACKWARD_AUTOCAST = COMPILER.find_patchable("torch._functorch.config", "backward_pass_autocast")
_set_strategy = COMPILER.find("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = COMPILER.find("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_SKIP = COMPILER.find("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_TRACE = COMPILER.find("torch._C._dynamo.eval_frame:_FrameAction.DEFAULT")


def only_inlined(function: Any, *, with_callees: bool = True) -> None:
    """Mark a function of amp's, so that Dynamo traces it only as part of a caller, and never by itself."""
    if not COMPILER.missing:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP if with_callees else _TRACE))


def threads_share_compiler_settings() -> bool:
    """Return True if a setting of the compiler holds for the whole process, as in 2.9, and not per thread."""
    found, probe = getattr(*BACKWARD_AUTOCAST), "probe"
    contextvars.Context().run(setattr, *BACKWARD_AUTOCAST, probe)
    if is_shared := getattr(*BACKWARD_AUTOCAST) is probe:
        setattr(*BACKWARD_AUTOCAST, found)
    return is_shared


def copy_function(function: Any, scope: dict[str, Any]) -> Any:
    """Return a function with the same code, whose globals are `scope`."""
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _run_body(function: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a copy of a Python function of PyTorch's that does not first hand the call to a mode."""
    checks = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_func")}
    return copy_function(function, function.__globals__ | checks)(*args, **kwargs)


# It runs a function's body, whose calls a mode then sees. Older releases lack it.
redispatch_function: Callable[..., Any] = getattr(torch.overrides, "redispatch_function", _run_body)


def replace_hooks(tensor: Any, hooks: tuple[Any, Any]) -> tuple[Any, Any]:
    """Set a tensor's gradient hooks, which `swap_contents` leaves behind, and return the old ones."""
    earlier = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if earlier[0] is not hooks[0] or earlier[1] is not hooks[1]:
        tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks
    return earlier


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own table of buffers, which is many times quicker to read than `buffers()`."""
    return module._buffers


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module inside a wrapper that `torch.compile` has made, or None for any other module."""
    return getattr(module, "_orig_mod", None) if "_orig_mod" in vars(module).get("_modules", ()) else None


def is_causal_bias(tensor: Tensor) -> bool:
    """Return True for an attention mask object. Importing its class would import Dynamo."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(tensor, module.CausalBias)


def is_exporters_wrapper(module: torch.nn.Module) -> bool:
    """Return True for the module that `torch.export` wraps around a model."""
    return "_export_root" in vars(module).get("_modules", ())


def real_module(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module behind a proxy. Export uses those in a model that shares a module."""
    return module.get_base() if isinstance(module, _TracedModule) else module


def in_autograd_function() -> bool:
    """Return True inside the `forward` of a `torch.autograd.Function`.

    There PyTorch switches off forward-mode gradients too, which `no_grad` leaves on."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def in_backward() -> bool:
    """Return True inside a backward pass, on whichever thread it runs."""
    return bool(_backward_pass_number() != -1)


def edges_reached(node: Any) -> list[bool]:
    """Return whether the running pass wants each of a node's gradients. `autograd.grad` may want a few."""
    reached = []
    for following, _ in node.next_functions:
        try:
            reached.append(following is not None and _will_run_node(following))
        except RuntimeError:  # its answer for a leaf that `autograd.grad` asks for
            reached.append(True)
    return reached


def whole_batch(tensor: Tensor) -> Tensor:
    """Return the whole batch that a tensor stands for under `torch.vmap`, or among batched gradients."""
    level = 0
    while _is_batched_gradient(tensor):
        level += 1
        tensor = _remove_batch_axis(tensor, level, 1, 0)
    return torch.func.debug_unwrap(tensor, recurse=True)


def owner_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    base = tensor._base
    return tensor if base is None else base


def swap_contents(first: Any, second: Any) -> None:
    """Exchange two tensors' memory, dtype and gradient, while each stays the same Python object."""
    _swap_impl(first, second)
    if hasattr(first, "_local_tensor"):  # a DTensor's values
        first._local_tensor, second._local_tensor = second._local_tensor, first._local_tensor
        first._spec, second._spec = second._spec, first._spec


def fast_apply(function: Any) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves torch.func."""
    function._backward_cls.__init__ = object.__init__  # amp's patch of it is for others' functions
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def _plain_keys() -> set[int]:
    """Return the dispatch keys of a plain CPU tensor from inference mode, and of any other plain one."""
    keys = _KeySet(_Key.CPU).add(_Key.AutocastCPU)
    return {keys.raw_repr(), keys.add(_Key.AutogradCPU).add(_Key.ADInplaceOrView).raw_repr()}


_PLAIN_KEYS = KERNELS.missing or _plain_keys()


def is_plain_memory(tensor: Tensor) -> bool:
    """Return True if it lies in CPU memory as its strides say: not sparse, nested, batched or negated."""
    return _keys_of(tensor).raw_repr() in _PLAIN_KEYS


def runs_its_own_ops(kind: Any) -> bool:
    """Return True if a tensor subclass takes over both functions and kernels, as quantised weights do."""
    return kind.__torch_function__ is not _NO_FUNCTION and kind.__torch_dispatch__ is not _NO_DISPATCH


def run_kernel(op: Any, operand: Tensor, mode: AbstractContextManager[Any], args: Any, kwargs: Any) -> Any:
    """Run the op's kernel for the operand's device from inside a dispatch mode, with the mode on again."""
    keys = _keys_of(operand) & _keys_below(_Key.Python)
    with mode:
        return op.redispatch(keys, *args, **kwargs)


# Functions that run no Python. A dispatch mode, a tracer, torch.func and forward-mode AD, in that order.
WHO_NEEDS_PYTORCH_OPS = (
    *(_dispatch_mode_count, is_jit_tracing, in_function_transform),
    functools.partial(getattr, torch.autograd.forward_ad, "_current_level"),
)


def needs_pytorch_ops() -> bool:
    """Return True if something must see PyTorch's own ops."""
    *others, level = map(operator.call, WHO_NEEDS_PYTORCH_OPS)
    return any(others) or level >= 0


def is_transforming_ops() -> bool:
    """Return True under `make_fx`, torch.func or forward-mode AD, which must follow each value."""
    return bool(
        in_function_transform()
        or torch.autograd.forward_ad._current_level >= 0
        or (_dispatch_mode_count() and _proxy_mode() is not None)
    )


def hooks_saved_tensors() -> bool:
    """Return True if hooks take what the tape saves, as in a checkpoint without reentry."""
    return _saved_tensor_hooks(True) is not None


def onednn_has_bfloat16() -> bool:
    """Return True if PyTorch's oneDNN has bf16 kernels for this CPU."""
    check = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)
    with without_function_modes():
        return bool(check())


def busy_loop_of(backend: types.ModuleType) -> Callable[[int], None] | None:
    """Return the function that keeps a device busy for some cycles, if its module has one, as CUDA's does."""
    return getattr(backend, "_sleep", None)


def scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return the fp8 product of a row-major and a column-major matrix, with its partial sums in fp32."""
    return _scaled_mm(left, right, left_scale, right_scale, bias=bias, out_dtype=dtype)  # type: ignore[no-any-return]
