"""Drives PyTorch's own op and module databases under amp, and under `torch.autocast` beside it.

Run it as a script for the whole sweep; `test_torch_op_database.py` takes a part of the samples.
"""

import argparse
import contextlib
import itertools
import warnings
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import amp

LOWS = (torch.float16, torch.bfloat16)
SETTINGS = [(device, low) for device in ("gpu", "cpu") for low in LOWS] + [("npu-910", torch.float16)]
INPUTS = ("fp32", "16-bit", "mixed")
# Their results are whatever lay in memory.
UNINITIALISED = ("empty", "new_empty", "resize")


class Case(NamedTuple):
    name: str
    function: object  # of a nest of arguments
    arguments: object
    differentiable: bool


def is_float(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def op_cases(samples, ops=op_db):
    for op in ops:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNINITIALISED):
            continue
        torch.manual_seed(0)
        found = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
        for index in spread(len(found), samples):
            sample = found[index]
            yield Case(
                f"{op.full_name}[{index}]",
                lambda nest, op=op: op(nest[0], *nest[1], **nest[2]),
                (sample.input, tuple(sample.args), dict(sample.kwargs)),
                op.supports_autograd,
            )


def module_cases(samples, modules=module_db):
    for info in modules:
        torch.manual_seed(0)
        found = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
        )
        found = [each for each in found if each.forward_input is not None]
        for index in spread(len(found), samples):
            built, given = found[index].constructor_input, found[index].forward_input
            module = info.module_cls(*built.args, **built.kwargs)
            if info.is_lazy:
                module(*given.args, **given.kwargs)

            def function(nest, module=module):
                place = next(each.device for each in tree_leaves(nest) if isinstance(each, torch.Tensor))
                state = {
                    name: each.detach().clone() for name, each in module.state_dict(keep_vars=True).items()
                }
                for name, _ in module.named_parameters():
                    state[name] = state[name].to(place).requires_grad_(torch.is_grad_enabled())
                state = {name: each.to(place) for name, each in state.items()}
                return torch.func.functional_call(module, state, nest[0], nest[1])

            yield Case(f"{info.name}[{index}]", function, (tuple(given.args), dict(given.kwargs)), True)


def spread(count, most):
    """Up to so many indices, evenly spaced."""
    return sorted({index * count // min(count, most) for index in range(min(count, most))})


def prepared(arguments, inputs, low, stored):
    """Fresh tensors with values that `low` holds, so that every run starts from the same numbers."""
    count = itertools.count()

    def prepare(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not is_float(value):
            return value.detach().clone()
        lowered = inputs == "16-bit" or (next(count) == 0 and inputs == "mixed")
        fresh = value.detach().to(low)
        return (fresh if lowered and stored else fresh.float()).requires_grad_(value.requires_grad)

    return tree_map(prepare, arguments)


def run(case, arguments, context):
    """The float results, and the gradients of the float arguments."""
    torch.manual_seed(0)
    with context:
        results = [each for each in tree_leaves(case.function(arguments)) if isinstance(each, torch.Tensor)]
    wanted = [
        each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.requires_grad
    ]
    roots = [each for each in results if each.requires_grad and each.layout == torch.strided]
    gradients = []
    if case.differentiable and roots and wanted and not roots[0].is_cuda:
        seeds = [torch.ones_like(each) for each in roots]
        gradients = torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
    return [*results, *gradients]


def attempt(*arguments):
    try:
        return run(*arguments)
    except Exception as error:
        return error


def distance(found, exact):
    """The largest error of any tensor, relative to the largest finite value that it should hold."""
    worst = 0.0
    if len(found) != len(exact):
        return float("inf")
    for value, truth in zip(found, exact, strict=True):
        if value is None or truth is None or not truth.numel():
            continue
        if value.shape != truth.shape:
            return float("inf")
        wide = torch.complex128 if truth.is_complex() or value.is_complex() else torch.float64
        value, truth = (each.detach().to_dense().to(wide) for each in (value, truth))
        finite = truth.isfinite()
        if finite.any():
            error = (value - truth)[finite].abs().max() / truth[finite].abs().max().clamp(min=1.0)
            worst = max(worst, error.nan_to_num(nan=float("inf")).item())
    return worst


def is_wrong(found, exact, low):
    """Beyond sixteen roundings of the largest element."""
    return isinstance(found, Exception) or distance(found, exact) > 8 * torch.finfo(low).eps


def describe(found, exact):
    return (
        f"{type(found).__name__}: {found}"[:160] if isinstance(found, Exception) else distance(found, exact)
    )


def on_the_cpu(case):
    """Yields each setting with None, or with what went wrong where `torch.autocast` is right."""
    for low, inputs in itertools.product(LOWS, INPUTS):
        exact = attempt(case, prepared(case.arguments, inputs, low, False), contextlib.nullcontext())
        if isinstance(exact, Exception):
            continue
        native = None
        for device in (device for device, dtype in SETTINGS if dtype == low):
            context = amp.auto_cast(device=device, dtype=low)
            found = attempt(case, prepared(case.arguments, inputs, low, True), context)
            fault = None
            if is_wrong(found, exact, low):
                arguments = prepared(case.arguments, inputs, low, True)
                native = native or attempt(case, arguments, torch.autocast("cpu", low))
                fault = None if is_wrong(native, exact, low) else describe(found, exact)
            yield (device, low, inputs), fault


@contextlib.contextmanager
def cuda_autocast(low):
    """`torch.autocast("cuda")` switches itself off without a GPU, so its flags are set directly."""
    with torch.autocast("cuda", low, enabled=False, cache_enabled=False):
        torch.set_autocast_enabled("cuda", True)
        yield


def on_fake_cuda(case):
    """Fake tensors have no values, and their backward pass needs a real device. So a fault is an error."""

    def moved(value):
        if not isinstance(value, torch.Tensor):
            return "cuda" if isinstance(value, str) and value == "cpu" else value
        return torch.empty(value.shape, dtype=value.dtype, device="cuda")

    for low, inputs in itertools.product(LOWS, INPUTS):
        arguments = prepared(case.arguments, inputs, low, True)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            found = attempt(case, tree_map(moved, arguments), amp.auto_cast(dtype=low))
            failed = isinstance(found, Exception)
            failed = failed and not isinstance(
                attempt(case, tree_map(moved, arguments), cuda_autocast(low)), Exception
            )
        yield ("fake cuda", low, inputs), describe(found, None) if failed else None


def sweep(cases, places):
    """How many cases ran, and a line for each fault."""
    count, faults = 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in cases:
            for setting, fault in itertools.chain.from_iterable(place(case) for place in places):
                count += 1
                if fault is not None:
                    faults.append(f"{case.name} {setting}: {fault}")
    return count, faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help="the most to take of each op or module")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names to take")
    parser.add_argument("--places", nargs="*", default=["on_the_cpu", "on_fake_cuda"])
    options = parser.parse_args()
    ops, modules = (
        [each for each in database if any(part in each.name for part in options.only)]
        for database in (op_db, module_db)
    )
    cases = itertools.chain(op_cases(options.samples, ops), module_cases(options.samples, modules))
    count, faults = sweep(cases, [globals()[place] for place in options.places])
    print(*faults, f"{len(faults)} of {count} cases fail that torch.autocast passes", sep="\n")
