"""An ONNX graph under construction: typed values, nodes, casts and constants."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from amp import kernels
from amp.support.dtypes import BFLOAT16, FLOAT32, FLOATS, LOW, DType, NDArray

# The first opset with LayerNormalization. Vendors' compilers trail the standard, so we ask for no more.
OPSET = 17
BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
_RESULT_DTYPES = {
    **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "IsNaN", "IsInf"), BOOL),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape"), INT64),
}


def _operator(op_type: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    """Return a method of `Value` that adds a binary node."""
    return lambda self, other: self.graph.node(op_type, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. Arithmetic on it adds nodes."""

    graph: Graph
    name: str  # a constant gets its final, unique name when a node first uses it
    dtype: DType
    shape: tuple[int, ...] = ()  # known for an op's operands, and not tracked inside a lowering
    constant: NDArray | None = None

    __add__ = _operator("Add")
    __radd__ = _operator("Add", True)
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", True)
    __mul__ = _operator("Mul")
    __rmul__ = _operator("Mul", True)
    __truediv__ = _operator("Div")
    __rtruediv__ = _operator("Div", True)
    __lt__ = _operator("Less")
    __gt__ = _operator("Greater")
    __matmul__ = _operator("MatMul")

    def __neg__(self) -> Value:
        return self.graph.node("Neg", self)

    def __abs__(self) -> Value:
        return self.graph.node("Abs", self)

    def to(self, dtype: DType) -> Value:
        return self.graph.cast(self, dtype)

    def reshape(self, shape: Sequence[int]) -> Value:
        reshaped = self.graph.node("Reshape", self, list(shape), **({"allowzero": 1} if 0 in shape else {}))
        return replace(reshaped, shape=tuple(shape))

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Value:
        """Reduce over `axes`, where `kind` is Sum, Mean, Max, Min or Prod."""
        if not axes:
            return self  # ONNX would read no axes as all of them
        if kind == "Sum":
            return self.graph.node("ReduceSum", self, list(axes), keepdims=int(keep))
        return self.graph.node(f"Reduce{kind}", self, axes=list(axes), keepdims=int(keep))


def _element_type(dtype: DType) -> int:
    return onnx.TensorProto.BFLOAT16 if dtype == BFLOAT16 else helper.np_dtype_to_tensor_dtype(dtype)


def _accepts(op_type: str, position: int, dtype: DType) -> bool:
    """Return whether the opset lets this input of a node have the dtype."""
    spelling = onnx.TensorProto.DataType.Name(_element_type(dtype)).lower()
    return f"tensor({spelling})" in onnx.defs.get_schema(op_type, OPSET).inputs[position].types


class Graph:
    """The nodes and constants of an ONNX graph, which `serialize` writes out."""

    def __init__(self) -> None:
        self.scope = ""  # the module path and the op that new nodes are named after
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._casts: dict[tuple[str, DType], Value] = {}
        self._uses: dict[str, int] = {}

    def unique_name(self, preferred: str) -> str:
        """Return `preferred`, with a number appended if that name is taken."""
        name = preferred
        while name in self._uses:
            self._uses[preferred] += 1
            name = f"{preferred}_{self._uses[preferred]}"
        self._uses[name] = 0
        return name

    def constant(self, values: Any, dtype: DType | None = None, name: str = "") -> Value:
        array = np.asarray(values, dtype)
        return Value(self, name, array.dtype, array.shape, array)

    def cast(self, value: Value, dtype: DType) -> Value:
        """Return the value in `dtype`. A weight is stored rounded and never widened, to halve the file."""
        if value.dtype == dtype:
            return value
        if value.constant is not None and not (value.shape and value.dtype in LOW):
            return self.constant(kernels.cast(value.constant, dtype), name=value.name)
        if (key := (self._name(value), dtype)) not in self._casts:
            self._casts[key] = self._add("Cast", [value], dtype, {"to": _element_type(dtype)})
        return replace(self._casts[key], shape=value.shape)

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node, and return its result.

        Among the inputs, a number takes the data's dtype, a list is int64, and None is left out."""
        position = int(op_type == "Where")
        dtype = next(each.dtype for each in inputs[position:] if isinstance(each, Value))
        # Where the opset lacks the dtype, as it lacks bf16 for Conv, the node runs wider between casts.
        wider = (FLOAT32,) if dtype in FLOATS else (INT64, FLOAT32)
        runs_in = next((each for each in (dtype, *wider) if _accepts(op_type, position, each)), dtype)
        values = []
        for place, each in enumerate(inputs):
            if each is not None and not isinstance(each, Value):
                each = self.constant(each, INT64 if isinstance(each, list) else dtype)
            if each is not None:
                values.append(each.to(runs_in) if each.dtype == dtype and place >= position else each)
        if op_type in _RESULT_DTYPES:
            return self._add(op_type, values, _RESULT_DTYPES[op_type], attributes)
        return self._add(op_type, values, runs_in, attributes).to(dtype)

    def _add(self, op_type: str, inputs: Sequence[Value], dtype: DType, attributes: dict[str, Any]) -> Value:
        """Add a node with no casts, and return its result."""
        name = self.unique_name(f"{self.scope}/{op_type}")
        self._nodes.append(
            helper.make_node(op_type, list(map(self._name, inputs)), [name], name, **attributes)
        )
        return Value(self, name, dtype)

    def _name(self, value: Value) -> str:
        """Return the name by which nodes refer to a value, storing a constant on its first use."""
        if value.constant is None:
            return value.name
        raw = value.constant.tobytes()
        shape = value.constant.shape
        key = value.name, value.dtype, shape, hashlib.blake2b(raw).digest()
        if key not in self._initializers:
            self._initializers[key] = onnx.TensorProto(
                name=self.unique_name(value.name or "constant"),
                data_type=_element_type(value.dtype),
                dims=shape,
                raw_data=raw,
            )
        return str(self._initializers[key].name)

    def serialize(self, inputs: Sequence[Value], outputs: Mapping[str, tuple[Value, Sequence[Any]]]) -> bytes:
        """Return the checked model as bytes, without the nodes that no output needs.

        Each output comes with its declared shape."""
        declared = []
        for preferred, (value, shape) in outputs.items():
            name = self.unique_name(preferred)
            self._nodes.append(helper.make_node("Identity", [self._name(value)], [name], name))
            declared.append(helper.make_tensor_value_info(name, _element_type(value.dtype), shape))
        needed = {each.name for each in declared}
        nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        initializers = [each for each in self._initializers.values() if each.name in needed]
        if sum(len(each.raw_data) for each in initializers) > onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError(
                "the weights exceed the 2 GB that one ONNX file holds; export the model in parts"
            )
        given = [
            helper.make_tensor_value_info(each.name, _element_type(each.dtype), each.shape) for each in inputs
        ]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes[::-1], "forward", given, declared, initializers),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="amp",
        )
        content: bytes = model.SerializeToString()
        onnx.checker.check_model(content, full_check=True)
        return content
