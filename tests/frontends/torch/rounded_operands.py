"""Holds the preview on a CPU to the accelerator's path: what that one rounds, this one must round too.

The accelerator's side is read off the kernels that a call launches on fake CUDA tensors, not off amp's plans.
"""

import contextlib

import torch
import torch.nn.functional as F
from op_database import Case, attempt, is_float
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import amp
from amp.frontends.weights import masters_override
from amp.policy.vocabulary import OPS
from amp.support.blocks import assigned

aten = torch.ops.aten
# What copies a value or clamps it to a range. Rounding after these is as good as rounding before them.
CARRIERS = (aten._to_copy, aten.clone, aten.clamp, aten.where, aten.isinf, aten.abs, aten.eq)
ALL_WHITE = {"level": "O2", "use_promote": False, "custom_white_list": set(OPS)}
# The block's settings, and what the fp32 arguments become.
SETTINGS = [
    ({"device": "gpu", "dtype": torch.bfloat16, **ALL_WHITE}, "fp32"),
    ({"device": "gpu", "dtype": torch.float16, **ALL_WHITE}, "first in 16 bits"),
    ({"device": "gpu", "dtype": torch.bfloat16}, "first in 16 bits"),
    ({"device": "gpu", "dtype": torch.bfloat16, "level": "O2"}, "masters"),
]


class Reads(TorchDispatchMode):
    """Notes which fp32 arguments are narrowed to `low`, and which some kernel reads with all their bits."""

    def __init__(self, values, low):
        super().__init__()
        self.low, self.narrowed, self.whole = low, set(), set()
        self.copies = {id(each): (each, {index}) for index, each in enumerate(values) if is_float(each)}

    def behind(self, nest):
        return {index for each in tree_leaves(nest) for index in self.copies.get(id(each), (None, ()))[1]}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        read = self.behind((args, kwargs))
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if function.overloadpacket is aten._to_copy and is_float(args[0]) and result.dtype is self.low:
            self.narrowed |= read
        elif function.is_view or function.overloadpacket in CARRIERS:
            self.copies |= {id(each): (each, read) for each in made}
        elif made:
            self.whole |= read
        return result


@contextlib.contextmanager
def block(values, settings, inputs):
    masters = frozenset(id(each) for each in values if is_float(each) and inputs == "masters")
    with assigned(masters_override, masters), amp.auto_cast(**settings):
        yield


def rounded_on_cuda(case, values, spec, settings, inputs):
    """Return the indices of the values that an accelerator reads only after rounding them."""

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return "cuda" if isinstance(value, str) and value == "cpu" else value
        return torch.empty(value.shape, dtype=value.dtype, device="cuda")

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        fakes = list(map(moved, values))
        with Reads(fakes, settings["dtype"]) as reads:
            results = attempt(case, tree_unflatten(fakes, spec), block(fakes, settings, inputs))
    return set() if isinstance(results, Exception) else reads.narrowed - reads.whole - reads.behind(results)


def preview(case, values, spec, settings, inputs, rounded, records):
    """Return the results and gradients on the CPU, with the values at the indices `rounded` rounded first."""
    fresh = list(values)
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            copy = (
                value.detach().to(settings["dtype"]).float() if index in rounded else value.detach().clone()
            )
            fresh[index] = copy.requires_grad_(records and value.requires_grad)
    return attempt(case, tree_unflatten(fresh, spec), block(fresh, settings, inputs))


def difference(found, expected):
    """Return how two runs differ in any bit, or None."""
    if isinstance(found, Exception) or isinstance(expected, Exception):
        return (
            None if type(found) is type(expected) else f"only one run raises: {found!r:.80}, {expected!r:.80}"
        )
    try:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None


def as_on_an_accelerator(case):
    """Yield each setting under which an accelerator rounds something, with None or the preview's fault."""
    for settings, inputs in SETTINGS:
        values, spec = tree_flatten(case.arguments)
        if inputs == "first in 16 bits" and values and is_float(first := values[0]):
            values[0] = first.detach().to(settings["dtype"]).requires_grad_(first.requires_grad)
        rounded = rounded_on_cuda(case, values, spec, settings, inputs)
        for records in (False, True) if rounded else ():
            runs = (preview(case, values, spec, settings, inputs, each, records) for each in ((), rounded))
            yield (settings["dtype"], settings.get("level", "O1"), inputs, records), difference(*runs)


def further_cases():
    """Yield calls that the database lacks, or has with too few values for a rounding to show."""
    torch.manual_seed(0)

    def learned(*shape):
        return (3 * torch.randn(shape)).requires_grad_()

    attend, labels = F.scaled_dot_product_attention, torch.arange(40) % 10
    q, k, v, bias = learned(2, 4, 9, 8), learned(2, 4, 7, 8), learned(2, 4, 7, 8), learned(4, 9, 7)
    calls = {
        "learned bias": (attend, (q, k, v, bias), {}),
        "bias and dropout": (attend, (q, k, v), {"attn_mask": bias[0].detach(), "dropout_p": 0.25}),
        "bias and grouped queries": (attend, (q, k[:, :2], v[:, :2], bias), {"enable_gqa": True}),
        "class weights": (F.cross_entropy, (learned(40, 10), labels, torch.rand(10)), {"reduction": "none"}),
        "0-d exponent": (torch.pow, (learned(40).abs(), torch.tensor(3.3)), {}),
        "LSTM states": (
            torch.lstm_cell,
            (
                learned(5, 4),
                (learned(5, 3), learned(5, 3)),
                learned(12, 4) / 9,
                learned(12, 3) / 9,
                *learned(2, 12),
            ),
            {},
        ),
    }
    for name, (function, *arguments) in calls.items():
        yield Case(name, lambda nest, function=function: function(*nest[0], **nest[1]), arguments, True)


def one_of_each_kind(cases):
    """Yield the first case of each op with these dtypes, ranks and flags, if it has values to round."""
    seen = set()
    for case in cases:
        values = tree_leaves(case.arguments)
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        kind = (
            case.name.partition("[")[0],
            tuple((each.dtype, each.ndim, each.requires_grad) for each in tensors),
            tuple(bool(each) for each in values if isinstance(each, bool | float)),
        )
        if kind not in seen and all(each.numel() and each.layout is torch.strided for each in tensors):
            seen.add(kind)
            yield case
