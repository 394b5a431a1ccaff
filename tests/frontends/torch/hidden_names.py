"""A program: hide each name of PyTorch from amp in turn, and print as JSON how each use of amp then ends."""

import json
import os
import pkgutil
import sys
import warnings

import numpy as np
import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.frontends.events import observe

FRONT_END = ("amp.frontends.torch", "amp.casting.compiled")
resolve_name = pkgutil.resolve_name


def numpy_only():
    weight = amp.asarray(np.ones((2, 2), np.float32))
    with amp.auto_cast():
        assert (weight @ weight).dtype == np.float16
    assert amp.GradScaler(init_scale=4.0).scale(np.float32(2)) == 8


def forward(run=lambda layer, x: layer(x), kernels="0"):
    os.environ["AMP_TORCH_KERNELS"] = kernels
    layer = nn.Linear(4, 4)
    with amp.auto_cast():
        result = run(layer, torch.ones(2, 4, requires_grad=True))
    assert result.dtype == torch.float16
    return layer, result.float().sum()


def scaled_step():
    layer, loss = forward()
    scaler = amp.GradScaler(init_scale=4.0)
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters()))
    assert layer.bias.grad.tolist() == [2] * 4


def observed():
    events = []
    with observe(events.append):
        forward()[1].backward()
    assert [each.phase for each in events if each.op == "linear"] == ["forward", "backward"]


def compiled():
    torch.compiler.reset()
    forward(lambda layer, x: torch.compile(layer, backend="eager")(x))


USES = {
    "numpy": numpy_only,
    "eager": lambda: forward()[1].backward(),
    "kernels": lambda: forward(kernels="1")[1].backward(),
    "checkpoint": lambda: forward(lambda *call: checkpoint(*call, use_reentrant=False))[1].backward(),
    "scaler": scaled_step,
    "observer": observed,
    "decorate": lambda: amp.decorate(nn.Linear(4, 4), level="O2"),
    "master_grad": lambda: amp.decorate(nn.Linear(4, 4), level="O2", master_weight=False, master_grad=True),
}


def refusals(uses):
    found = {}
    for name, use in uses.items():
        try:
            use()
        except Exception as error:  # Dynamo wraps what is raised while it traces
            if "amp was tested with" not in str(error):
                raise
            found[name] = str(error)
    return found


def hide(hidden):
    """Import the front end again, with PyTorch itself left whole."""

    def resolve_unless_hidden(name):
        if name == hidden:
            raise AttributeError(name)
        return resolve_name(name)

    for name, module in list(sys.modules.items()):
        if name.startswith(FRONT_END):
            del sys.modules[name]
            if library := vars(module).get("_library"):
                library._destroy()
    for each in vars(sys.modules["amp.frontends.protocol"]).values():
        getattr(each, "cache_clear", lambda: None)()
    pkgutil.resolve_name = resolve_unless_hidden


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = {"": ["", refusals({**USES, "compile": compiled})]}
    features = vars(sys.modules["amp.frontends.torch.features"])
    names = {key: list(each.names) for key, each in features.items() if isinstance(each, features["Feature"])}
    for feature, hidden in [(key, name) for key in names for name in names[key]]:
        hide(hidden)
        uses = {**USES, "compile": compiled} if hidden in names["COMPILER"] else USES
        results[f"{feature} {hidden}"] = [hidden, refusals(uses)]
    print(json.dumps(results))
