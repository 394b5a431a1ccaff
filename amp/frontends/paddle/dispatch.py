"""Running an intercepted call, in the way that suits its kind and its device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from amp import kernels
from amp.frontends import events, values
from amp.frontends.paddle import products, tape, tensors, tracer
from amp.frontends.paddle.catalog import FACTS, Builtin
from amp.frontends.paddle.invocation import Invocation, floats_in, has_16_bits, map_floats
from amp.frontends.paddle.rounding import Rounding
from amp.frontends.paddle.tensors import PADDLE_FLOATS, RAW, dtype_of
from amp.frontends.weights import is_master
from amp.policy import active
from amp.policy.decision import uncast
from amp.policy.vocabulary import having
from amp.support.dtypes import FLOAT32, FLOAT64, LOW, DType
from amp.support.warnings import NotCastWarning, warn_once

_KEEP_SCALARS = having("arithmetic")
_SELECTS = having("selects") | set(FACTS["selecting"])
Through = Sequence[DType | None]  # for each operand, the dtype that it is rounded to


def intercept(builtin: Builtin) -> Callable[..., Any]:
    """Return the function that stands in for a built-in."""
    function = builtin.function

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        is_idle = active.current.get() is None and not events.observers.get()
        if is_idle and not has_16_bits(args) and not (kwargs and has_16_bits(kwargs.values())):
            return function(*args, **kwargs)
        if builtin.name == "run_program" or not paddle.in_dynamic_mode():
            _warn_of_static_graph()
            return function(*args, **kwargs)
        out = kwargs.pop("out") if isinstance(kwargs.get("out"), Tensor) else None
        result = _run(Invocation(builtin, args, kwargs))
        return result if out is None else RAW.assign_out_(result.astype(out.dtype), out)

    return functools.update_wrapper(intercepted, function)


def keeping_source(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that only hands values on, so that observers still learn which op made them."""

    def copy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(tensor, *args, **kwargs)
        if events.observers.get():
            target, given = tensor if result is None else result, floats_in([tensor, *args])
            if target.is_dense() and target._is_shared_buffer_with(tensor):
                tensors.note_alias(target, tensor)
            values.inherit(tensors.locate(target), map(tensors.locate, given), is_whole=True)
        return result

    return functools.update_wrapper(copy, function)


def _run(call: Invocation) -> Any:
    if not call.operands:
        return _create(call)
    leaves = [each for each in call.operands if each.is_leaf and tape.is_recorded(each)]
    tape.note_leaves(leaves)
    if call.builtin.in_place and leaves and leaves[0] is call.args[0]:
        return call.unchanged()  # which Paddle refuses
    if call.name == "cast":
        return _cast(call)
    return _move(call) if call.name in FACTS["moving"] and not _sums_rows(call) else _compute(call)


def _sums_rows(call: Invocation) -> bool:
    """Return whether this is a lookup whose backward pass would add rows up in 16 bits."""
    x = call.operands[0]
    if not (call.op == "index" and tensors.is_low(x) and tape.is_recorded(x)):
        return False
    index = call.args[1]
    return any(isinstance(each, Tensor | list) for each in (index if type(index) is tuple else [index]))


def _warn_of_static_graph() -> None:
    if (region := active.current.get()) is not None and tracer.is_casting(region):
        region.saw_op = True
        warn_once(
            "amp neither casts nor sees the ops of a static graph, such as paddle.jit.to_static makes. "
            "Run the layer in dynamic mode, as after paddle.jit.enable_to_static(False)",
            NotCastWarning,
        )


def _create(call: Invocation) -> Any:
    """Run a call that reads no floats. On a CPU, amp rounds its result."""
    if (named := call.named) not in LOW or call.builtin.in_place or tracer.location() != "cpu":
        return call.unchanged()
    return map_floats(lambda each: tensors.cast(each, named or FLOAT32), call.run_on(()))


def _move(call: Invocation) -> Any:
    x = call.operands[0]
    source = values.source_at(tensors.locate(x)) if call.is_observed else None
    if (result := call.unchanged()) is x and source:  # `contiguous()` moves its own operand
        values.record_source(tensors.locate(x), source)
    if result._is_shared_buffer_with(x) or (call.op != "copy" and is_master(tensors.base_of(x))):
        tensors.note_view(result, x)
    if not call.is_observed or result is x:
        return result
    return call.finish(call.begin(uncast((dtype_of(x),), f"{call.op} only moves values")), result)


def _cast(call: Invocation) -> Any:
    x, named, was_observed = call.operands[0], call.named, call.is_observed
    call.is_observed = named in LOW and events.follows_casts(events.observers.get())
    if named in (None, dtype_of(x)) or not call.is_on_host or LOW.isdisjoint((named, dtype_of(x))):
        result, call.is_observed = call.unchanged(), False
    else:
        rounding = call.begin(uncast((named or FLOAT32,), "the call names its dtype"))
        result = call.finish(
            rounding, rounding.outlet(rounding.inlet(0, x, None, dtype_of(x)), named or FLOAT32)
        )
        if call.builtin.in_place:
            x.reconstruct_from_(result, False)
            return x
    if was_observed and not call.is_observed:
        values.inherit(tensors.locate(result), [tensors.locate(x)], is_whole=True)
    return result


def _compute(call: Invocation) -> Any:
    operands, masters = call.operands, call.read_as()
    dtypes = [low or dtype_of(x) for x, low in zip(operands, masters, strict=True)]
    counted = [dtype for dtype, x in zip(dtypes, operands, strict=True) if x.ndim or call.builtin.in_place]
    rounding = call.begin(decision := call.decide(call.op, tuple(counted or dtypes)))
    through: list[DType | None] = [None] * len(masters) if decision.reads_masters_whole else list(masters)
    if not call.is_on_host:
        return call.finish(rounding, _on_accelerator(call, rounding, through))
    target = rounding.dtype
    if not (rounding.reporter or decision.arithmetic or decision.flushes) and LOW.isdisjoint(
        [target, *dtypes]
    ):
        return _keeping_statistics(call, operands)
    for position, x in enumerate(operands[:1] if call.info.kind == "norm" else operands):
        if target in LOW and decision.rule != "uncast" and (x.ndim or call.op not in _KEEP_SCALARS):
            through[position] = target
    return call.finish(rounding, (_product if call.info.is_product else _widened)(call, rounding, through))


def _widened(call: Invocation, rounding: Rounding, through: Through) -> Any:
    """Run Paddle's fp32 kernel between inlets and outlets."""
    operands, target, format = call.operands, rounding.dtype, rounding.decision.arithmetic
    if call.op == "embedding" and not tensors.is_low(operands[0]):
        # Only the rows that it picks are rounded. No node takes the table's gradient if that is sparse.
        is_sparse, own = call.args[-1] is True, dtype_of(operands[0])
        rows = call.run_on(operands if is_sparse else [rounding.inlet(0, operands[0], None, own)])
        return rounding.outlet(Rounding(rounding.decision).inlet(0, rows, through[0], own), target)
    wide = FLOAT64 if target == FLOAT64 else FLOAT32
    read = [
        rounding.inlet(at, x, low, wide if tensors.is_low(x) else dtype_of(x), format)
        for at, (x, low) in enumerate(zip(operands, through, strict=True))
    ]
    written = operands[0] if call.builtin.in_place and call.args[0] is operands[0] else None
    if written is not None and read[0] is not written and read[0]._is_shared_buffer_with(written):
        read[0] = RAW.assign(read[0])
    result = _keeping_statistics(call, read)
    rounding.computes = call.info.kind != "view" and call.op not in _SELECTS
    if written is not None:
        if (stored := rounding.outlet(read[0], target)) is not written:
            RAW.assign_out_(stored, written)
        return map_floats(lambda each: written if each is read[0] else each, result)
    if call.info.kind == "norm" and isinstance(result, list | tuple):  # its statistics stay in fp32
        return type(result)([rounding.outlet(result[0], target), *result[1:]])
    return map_floats(
        lambda x: rounding.outlet(x, target if dtype_of(x) == wide else dtype_of(x), format), result
    )


def _keeping_statistics(call: Invocation, read: Sequence[Tensor]) -> Any:
    """Run the op. If it updates running statistics, an overflowed batch leaves them as they were."""
    positions = FACTS["statistics"].get(call.name, ())
    before = [tensors.array_of(call.operands[each]).copy() for each in positions]
    result = call.run_on(read)
    if positions:
        after = [tensors.array_of(read[each]) for each in positions]
        for each, stored in zip(positions, after if kernels.all_finite(after) else before, strict=True):
            tensors.array_of(call.operands[each])[...] = stored
    return result


def _product(call: Invocation, rounding: Rounding, through: Through) -> Any:
    """Run a product, on a primitive if it has one and computes in anything but plain fp32."""
    operands, decision, target = call.operands, rounding.decision, rounding.dtype
    if call.op == "linear" and len(operands) == 3 and call.caster is not None:
        profile = call.caster.profile
        if not (profile.describes_cpu or profile.hardware.device_type in FACTS["fused_bias"]):
            return _with_separate_bias(call, rounding, through)
    is_special = target in LOW or (target == FLOAT32 and decision.arithmetic is not None)
    if not (is_special and call.name in products.BINDINGS and all(0 not in x.shape for x in operands)):
        return _widened(call, rounding, through)
    read = []
    for position, (x, low) in enumerate(zip(operands, through, strict=True)):
        # The kernel rounds a weight as it reads. An activation is kept for backward, so it is cast first.
        is_left = decision.recipe is not None or tensors.base_of(x) is not None
        low = None if is_left and low == target else low
        read.append(rounding.inlet(position, x, low, target if low else dtype_of(x)))
    run = products.runner(rounding, operands[1])
    return rounding.outlet(call.run_on(read, functools.partial(products.BINDINGS[call.name], run)), target)


def _with_separate_bias(call: Invocation, rounding: Rounding, through: Through) -> Tensor:
    """Run a linear layer as a product, and an `add` with a precision of its own. It is still one event."""
    x, weight, bias = call.operands
    product = _product(Invocation(call.builtin, (x, weight, None, *call.args[3:]), {}), rounding, through[:2])
    master = call.read_as()[2]
    adding = Rounding(call.decide("add", (rounding.dtype, master or dtype_of(bias))))
    low, wide = (adding.dtype, FLOAT32) if adding.dtype in LOW else (None, adding.dtype)
    bias = rounding.inlet(2, bias, low or (None if adding.decision.reads_masters_whole else master), wide)
    rounding.forget_outlets()
    return rounding.outlet(RAW.add(adding.inlet(0, product, low, wide), bias), adding.dtype)


def _on_accelerator(call: Invocation, rounding: Rounding, through: Through) -> Any:
    """Round the master weights, and leave the rest of the casting to Paddle's tracer."""
    if call.caster is not None and tracer.location() == "cpu":
        warn_once("amp casts only plain tensors on a CPU, not distributed or sparse ones", NotCastWarning)
        return call.unchanged()
    read, reporter = call.operands, rounding.reporter
    is_hooked = reporter and not call.builtin.in_place and all(x.is_dense() for x in read)
    if is_hooked:
        read = [rounding.inlet(position, x, None, dtype_of(x)) for position, x in enumerate(read)]
    result = call.run_on(
        [RAW.cast(x, PADDLE_FLOATS[y]) if y else x for x, y in zip(read, through, strict=True)]
    )
    if reporter and (results := floats_in(result)) and dtype_of(results[0]) != rounding.dtype:
        reporter.decision = replace(reporter.decision, dtype=dtype_of(results[0]), reason="Paddle chose it")
    return map_floats(lambda each: rounding.outlet(each, dtype_of(each)), result) if is_hooked else result
