"""One model with the same weights on both front ends."""

import numpy as np
import pytest
import torch

import amp
from amp.frontends.events import observe
from amp.frontends.protocol import frontend_of
from amp.policy.profile_files import builtin_profiles

pytestmark = pytest.mark.usefixtures("amp_kernels")
SETTINGS = [(profile.name, dtype.name) for profile in builtin_profiles() for dtype in profile.dtypes]


def build(nn):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d(2)
            )
            self.tokens, self.norm = nn.Embedding(5, 16), nn.LayerNorm(16)
            self.query, self.up, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(64, 3)

        def forward(self, images, tokens, targets):
            functional = nn.functional
            x = self.stem(images).reshape(6, 4, 16) + self.tokens(tokens)
            normed = self.norm(x).reshape(6, 1, 4, 16)
            x = x + functional.scaled_dot_product_attention(self.query(normed), normed, normed).reshape(
                6, 4, 16
            )
            gate = functional.softmax(functional.gelu(self.up(x)), dim=-1)
            return functional.cross_entropy(self.head((x * gate).reshape(6, 64)), targets)

    return Model()


def step(model, batch, **settings):
    frontend, dtypes = frontend_of(model), []

    def note(event):
        if event.phase == "forward":
            dtypes.append((event.op, event.module, frontend.dtype(event.outputs[0]).name, event.flops))

    with observe(note), amp.auto_cast(**settings):
        loss = model(*batch)
    amp.GradScaler(init_scale=256.0).scale(loss).backward()
    grads = {name: frontend.to_numpy(each.grad) for name, each in model.named_parameters()}
    return dtypes, grads


@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
@pytest.mark.parametrize(("device", "dtype"), SETTINGS)
def test_both_front_ends_give_the_same_dtypes_and_gradients(device, dtype, level):
    theirs, ours, random = build(torch.nn), build(amp.nn), np.random.default_rng(0)
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    amp.decorate([ours, theirs], level=level, dtype=dtype)
    batch = (
        random.standard_normal((6, 2, 8, 8), np.float32),
        random.integers(5, size=(6, 4)),
        np.arange(6) % 3,
    )
    settings = {"device": device, "dtype": dtype, "level": level}

    numpy_dtypes, numpy_grads = step(ours, batch, **settings)
    torch_dtypes, torch_grads = step(theirs, list(map(torch.from_numpy, batch)), **settings)

    assert torch_dtypes == numpy_dtypes
    assert {name: each.dtype for name, each in torch_grads.items()} == {
        name: each.dtype for name, each in numpy_grads.items()
    }
    # Ops that are not on our kernels may round the other way, which moves a gradient by a step of its terms.
    eps = torch.finfo(getattr(torch, dtype)).eps
    for name, gradient in numpy_grads.items():
        expected = gradient.astype(np.float64)
        terms = numpy_grads[
            "stem.0.weight" if name == "stem.0.bias" else name
        ]  # batch norm cancels that bias
        typical = np.sqrt(np.mean(terms.astype(np.float64) ** 2))
        np.testing.assert_allclose(
            torch_grads[name].astype(np.float64), expected, rtol=eps, atol=2 * eps * typical
        )
    first, second = (
        np.concatenate([grads[name].astype(np.float64).ravel() for name in numpy_grads])
        for grads in (numpy_grads, torch_grads)
    )
    assert np.linalg.norm(first - second) <= eps * np.linalg.norm(first)
