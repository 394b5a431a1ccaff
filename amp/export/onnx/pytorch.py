"""Exporting a PyTorch model to ONNX with PyTorch's own exporter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from amp.frontends.torch.tensors import from_numpy
from amp.support.nests import as_arguments, map_leaves


def _as_argument(leaf: Any) -> Any:
    return from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf


def export(model: torch.nn.Module, inputs: Any, path: Path) -> None:
    """Write one call of the model to `path`, under the `auto_cast` in force."""
    positional, named = as_arguments(map_leaves(_as_argument, inputs))
    with torch.no_grad():  # or attention is traced by one kernel and decomposed by another
        program = torch.onnx.export(model, positional, kwargs=named, dynamo=True, verbose=False)
    assert program is not None
    weights = (each.const_value for each in program.model.graph.initializers.values())
    if sum(each.nbytes for each in weights if each is not None) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            "the weights exceed the 2 GB that one ONNX file holds; call amp.apply(model, policy) and then "
            "torch.onnx.export, which puts them in a second file"
        )
    path.write_bytes(program.model_proto.SerializeToString())
