"""Small models, and the kernels that they launch on fake CUDA tensors."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import amp

NO_KERNELS = {"device", "empty", "empty_like", "new_empty", "_unsafe_view", "lift_fresh"}


class Kernels(TorchDispatchMode):
    """Lists the ops that launch a kernel, and counts the elements that are cast."""

    def __init__(self):
        super().__init__()
        self.names, self.cast, self.calls = [], 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if func.namespace == "aten" and not func.is_view and name not in NO_KERNELS:
            self.names.append(name)
            self.cast += args[0].numel() if name == "_to_copy" else 0
        if name == "native_batch_norm" and args[0].is_cuda:  # a CPU build cannot update fake statistics
            args = (*args[:3], None, None, *args[5:])
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


@contextlib.contextmanager
def cuda_autocast():
    """Switch on CUDA's autocast, which `torch.autocast("cuda")` leaves off without a GPU."""
    with torch.autocast("cuda", torch.float16, enabled=False):
        torch.set_autocast_enabled("cuda", True)
        yield


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class LlamaLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            nn.Linear(width, width, bias=False) for _ in range(7)
        )

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (each(normed) for each in (self.q, self.k, self.v))
        x = x + self.o(F.softmax(q @ k.transpose(1, 2) * 0.25, -1) @ v)
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def llama():
    layers = nn.Embedding(64, 16), LlamaLayer(16), LlamaLayer(16), RMSNorm(16), nn.Linear(16, 64)
    return nn.Sequential(*layers, nn.Flatten(0, 1)), torch.zeros(1, 4, dtype=torch.long)


def conv_net():
    layers = [each for _ in range(2) for each in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 4)), torch.zeros(4, 8, 6, 6)


def normed_mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), torch.zeros(4, 8)


def on_fake_cuda(model):
    """Give the model fake buffers and frozen fake weights. Call it inside a `FakeTensorMode`."""
    for module in model.modules():
        for name, each in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty(each.shape, dtype=each.dtype, device="cuda")
            setattr(module, name, nn.Parameter(fake, False) if isinstance(each, nn.Parameter) else fake)
            vars(getattr(module, name)).update(vars(each))  # the marks of `decorate`
    return model


def backward_kernels(calls, loss):
    """Return the kernels of the backward pass of these recorded calls.

    A CPU build's autograd aborts on fake CUDA tensors, so the same ops are run again on the meta device."""
    twins = {}

    def twin(value):
        if not isinstance(value, torch.Tensor):
            return torch.device("meta") if isinstance(value, torch.device) else value
        if id(value) not in twins:
            twins[id(value)] = torch.empty(value.shape, dtype=value.dtype, device="meta")
            twins[id(value)].requires_grad_(isinstance(value, nn.Parameter))
        return twins[id(value)]

    for func, args, kwargs, result in calls:
        if func.namespace == "aten":
            again = func(*tree_map(twin, args), **tree_map(twin, kwargs))
            twins.update(zip(map(id, tree_leaves(result)), tree_leaves(again), strict=True))
    with Kernels() as kernels:
        twin(loss).backward()
    return kernels.names


def kernels_of_step(build, level):
    """Return the kernels of a forward and a backward pass: at one of amp's levels, or under autocast."""
    model, x = build()
    if level == "O2":
        amp.decorate(model, level="O2")
    with FakeTensorMode():
        model, x = on_fake_cuda(model), torch.empty(x.shape, dtype=x.dtype, device="cuda")
        labels = torch.zeros(4, dtype=torch.long, device="cuda")
        with Kernels() as kernels, cuda_autocast() if level == "autocast" else amp.auto_cast(level=level):
            loss = F.cross_entropy(model(x), labels)
    return kernels.names + backward_kernels(kernels.calls, loss)
