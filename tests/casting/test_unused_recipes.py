"""A recipe is never ignored in silence."""

import warnings

import pytest
import torch
from helpers import randn

import amp


@pytest.mark.parametrize("library", [amp, torch])
def test_a_block_in_which_nothing_took_the_recipe_warns(library):
    x = library.tensor(randn(1, 32, 32))
    with (
        pytest.warns(UserWarning, match="nothing in this block was quantised"),
        amp.auto_cast(recipe="mxfp8"),
    ):
        library.nn.Conv1d(32, 32, 1)(x)
    with warnings.catch_warnings(action="error"), amp.auto_cast(recipe="mxfp8"):
        library.nn.Conv1d(32, 32, 1)(x)
        with amp.auto_cast(recipe="hif8"):
            library.nn.Linear(32, 32)(x)


def test_onnx_refuses_a_recipe(tmp_path):
    with pytest.raises(ValueError, match="recipe=None"):
        amp.export.to_onnx(
            amp.nn.Linear(32, 32), randn(32, 32), tmp_path / "m.onnx", amp.Policy(recipe="hif8")
        )
