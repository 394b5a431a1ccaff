"""A recipe is never ignored in silence."""

import pytest
from helpers import randn

import amp


def test_onnx_refuses_a_recipe(tmp_path):
    with pytest.raises(ValueError, match="recipe=None"):
        amp.export.to_onnx(
            amp.nn.Linear(32, 32), randn(32, 32), tmp_path / "m.onnx", amp.Policy(recipe="hif8")
        )
