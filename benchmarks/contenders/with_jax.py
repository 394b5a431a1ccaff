"""The workloads as one jitted JAX step each, with channels last, which is XLA's faster layout on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import workloads

Weights = dict[str, Any]


def _linear(w: Weights, name: str, x: Any, dtype: Any) -> Any:
    return x.astype(dtype) @ w[f"{name}.weight"].astype(dtype).T + w[f"{name}.bias"].astype(dtype)


def _norm(w: Weights, name: str, x: Any, axes: Any) -> Any:
    wide = x.astype(jnp.float32)
    normal = (wide - wide.mean(axes, keepdims=True)) * jax.lax.rsqrt(wide.var(axes, keepdims=True) + 1e-5)
    return (normal * w[f"{name}.weight"] + w[f"{name}.bias"]).astype(x.dtype)


def _mlp(w: Weights, x: Any, dtype: Any) -> Any:
    return _linear(w, "4", jax.nn.relu(_linear(w, "2", jax.nn.relu(_linear(w, "0", x, dtype)), dtype)), dtype)


def _cnn(w: Weights, x: Any, dtype: Any) -> Any:
    x = x.transpose(0, 2, 3, 1).astype(dtype)
    for layer in (0, 3, 7, 10):
        x = jax.lax.conv_general_dilated(
            x, w[f"{layer}.weight"].astype(dtype), (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")
        )
        x = jax.nn.relu(_norm(w, str(layer + 1), x, (0, 1, 2)))
        if layer in (3, 10):
            x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max((2, 4))
    return _linear(w, "15", x.transpose(0, 3, 1, 2).reshape(len(x), -1), dtype)


def _gpt(w: Weights, tokens: Any, dtype: Any) -> Any:
    x = w["tokens.weight"][tokens] + w["positions.weight"]
    for block in (f"blocks.{i}" for i in range(4)):
        qkv = _linear(w, f"{block}.qkv", _norm(w, f"{block}.norm1", x, -1), dtype).reshape(
            *tokens.shape, 3, workloads.HEADS, -1
        )
        attended = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x = x + _linear(w, f"{block}.proj", attended.reshape(x.shape), dtype)
        hidden = jax.nn.gelu(
            _linear(w, f"{block}.up", _norm(w, f"{block}.norm2", x, -1), dtype), approximate=False
        )
        x = x + _linear(w, f"{block}.down", hidden, dtype)
    return _linear(w, "head", _norm(w, "norm", x, -1), dtype).reshape(-1, workloads.VOCABULARY)


def prepare(case: str, dtype: str = "float32") -> Callable[[], float]:
    forward, (x, y) = {"mlp": _mlp, "cnn": _cnn, "gpt": _gpt}[case], map(jnp.asarray, workloads.batch(case))
    weights = {
        key: jnp.array(value)
        for key, value in workloads.weights(case).items()
        if key.endswith(("weight", "bias"))
    }

    def loss_of(w: Weights, x: Any, y: Any) -> Any:
        logs = jax.nn.log_softmax(forward(w, x, jnp.dtype(dtype)).astype(jnp.float32))
        return -jnp.take_along_axis(logs, y[:, None], 1).mean()

    def update(state: Any, x: Any, y: Any) -> Any:
        w, means, squares, count = state
        loss, gradients = jax.value_and_grad(loss_of)(w, x, y)
        new = {key: workloads.adamw(w[key], gradients[key], means[key], squares[key], count + 1) for key in w}
        return (*({key: parts[i] for key, parts in new.items()} for i in range(3)), count + 1), loss

    compiled = jax.jit(update, donate_argnums=0)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(()))

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, x, y))
        return float(loss)

    return step
