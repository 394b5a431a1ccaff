"""Choosing how a call runs, by the table in routes.toml. It involves no timing, so results repeat.

| Traits | Meaning |
|---|---|
| eager, compiled, exported | The `Graph` that the call belongs to |
| cpu, accelerator | Where its data is |
| amx, amd-bf16, intel-bf16, arm-bf16 | The CPU's matrix instructions for its dtype |
| product, normalisation, view, arithmetic | The op's kind. Its name, ours or PyTorch's, is a trait too |
| sound | PyTorch's 16-bit CPU kernel for the op is trusted |
| faster-in-float32 | amp's kernel beats PyTorch's even where nothing is in 16 bits |
| 16-bit, 16-bit-input | Its result, or its first operand, is in 16 bits |
| rounded-operands, recipe | The decision rounds the factors of a product, or quantises them |
| sparse, weights-in-16-bits | Some factor is not dense; a norm's weights all have the result's dtype |
| inexact-scalar | PyTorch would round a scalar operand to 16 bits |
"""

from __future__ import annotations

import enum
import functools
import tomllib
from pathlib import Path

import llvmlite.binding
import torch

from amp.frontends.torch import private
from amp.frontends.torch.plan.bindings import BINDINGS
from amp.frontends.torch.plan.catalog import Role, TorchOp
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.tensors import LOW
from amp.policy import vocabulary

_TABLE = tomllib.loads(Path(__file__).with_name("routes.toml").read_text("utf-8"))
_ARITHMETIC = vocabulary.having("arithmetic")


class Graph(enum.Enum):
    """What a call becomes part of."""

    EAGER = "eager"  # no graph: it runs now
    COMPILED = "compiled"  # a graph for this process, which may hold amp's own ops
    EXPORTED = "exported"  # a graph for anywhere: the policy's casts, and nothing of this CPU or a preview


class Method(enum.Enum):
    """How a call runs where no primitive takes it."""

    NATIVE = "native"  # on PyTorch's kernel, with its operands cast
    WIDENED = "widened"  # in fp32 and rounded once, on PyTorch's tape: for ops that save little
    PROMOTED = "promoted"  # likewise, but only a 0-d operand is widened, and the kernel promotes the other
    EMULATED = "emulated"  # in fp32 in both passes, with the device's rounding and only 16 bits on the tape
    RECIPE = "recipe"  # quantised, on amp's kernels if they can read the tensors, or else on PyTorch's ops
    LOOKUP = "lookup"  # the op picks values from its first operand, and only those are cast, on any hardware


@functools.cache
def _has(instructions: str) -> bool:
    """Return True if the CPU has these instructions. LLVM is asked, since PyTorch 2.9 cannot tell."""
    if instructions == "onednn_bf16":  # LLVM does not report Arm's bf16
        return private.onednn_has_bfloat16()
    try:
        features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot read them on some Arm systems
        return False
    return any(features.get(instructions.replace("_", joint)) for joint in ("", "-"))


def cpu_suits_kernels() -> bool:
    """Return True if this CPU is one that amp's kernels are tuned for."""
    return all(map(_has, _TABLE["kernels_need"]))


def is_on_accelerator(call: Invocation) -> bool:
    return call.location != "cpu"


def emulates_device(call: Invocation, graph: Graph) -> bool:
    """Return True if amp must reproduce the device's rounding of a product's operands.

    An accelerator rounds by itself, and so does whatever runs an exported graph. The kernel of
    `flex_attention` is generated, and out of reach."""
    return not (is_on_accelerator(call) or graph is Graph.EXPORTED or call.op.spelling == "flex_attention")


def choose(call: Invocation, dtype: torch.dtype, graph: Graph, traits: list[str]) -> tuple[bool, Method]:
    """Return whether amp's primitive is the first choice for a call, and the method for PyTorch's kernels.

    `traits` has those that only the planner knows."""
    op, (first, *others) = call.op, call.operands
    found = {
        "cpu": not is_on_accelerator(call),
        "accelerator": is_on_accelerator(call),
        "16-bit": dtype in LOW,
        "16-bit-input": first.dtype in LOW,
        "sparse": op.is_product and any(each.layout is not torch.strided for each in call.operands),
        "weights-in-16-bits": op.kind == "norm" and all(each.dtype is dtype for each in others),
    }
    return _look_up(op, dtype, graph, *traits, *filter(found.get, found))


@functools.lru_cache(maxsize=4096)
def _look_up(op: TorchOp, dtype: torch.dtype, graph: Graph, *of_call: str) -> tuple[bool, Method]:
    """Return the table's answer for a call with these traits, and those of its op and of this CPU."""
    of_op = {
        "product": op.is_product,
        "arithmetic": op.name in _ARITHMETIC,
        "sound": op.facts & {"sound_in_16_bits", "read_the_format"},
        "view": op.role is Role.VIEW,
        "normalisation": op.kind == "norm",
        "faster-in-float32": op.spelling in BINDINGS and BINDINGS[op.spelling].in_float32,
    }
    traits = {*of_call, *filter(of_op.get, of_op), op.name, op.spelling, graph.value, _matrix_unit(dtype)}
    methods = [
        row["method"]
        for row in _TABLE["routes"]
        if all(traits.intersection(each.split("|")) for each in row.get("when", "").split())
        and traits.isdisjoint(row.get("unless", "").split())
    ]
    return methods[0] == "primitive", Method(next(each for each in methods if each != "primitive"))


def _matrix_unit(dtype: torch.dtype) -> str | None:
    """Return the trait for the matrix instructions that PyTorch has for `dtype` on this CPU, if any."""
    units = _TABLE["matrix_units"] if torch.backends.mkldnn.is_available() else ()  # type: ignore[no-untyped-call]
    fitting = (each for each in units if getattr(torch, each["dtype"]) is dtype)
    return next((each["trait"] for each in fitting if all(map(_has, each["instructions"]))), None)
