"""Drives PyTorch's own op and module databases under amp, and under `torch.autocast` beside it.

Run it as a script for the whole sweep; `test_torch_op_database.py` takes a part of the samples.
"""

import argparse
import contextlib
import functools
import itertools
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_utils import SEED
from torch.utils._pytree import tree_leaves, tree_map

import amp

LOWS = (torch.float16, torch.bfloat16)
SETTINGS = [(device, low) for device in ("gpu", "cpu") for low in LOWS] + [("npu-910", torch.float16)]
INPUTS = ("fp32", "16-bit", "mixed")
# Their results are whatever lay in memory.
UNINITIALISED = ("empty", "new_empty", "resize")
# It inverts a product of low rank, which has full rank once it is rounded to 16 bits. Autocast raises on it.
ILL_POSED = "linalg.pinv.singular"
FP16_MAX = torch.finfo(torch.float16).max
# The samples are of order 1, so fp32 itself gives up to this where the exact answer is zero.
FP32_NOISE = 2.0**-20


class Case(NamedTuple):
    name: str
    function: object  # of a nest of arguments
    arguments: object
    differentiable: bool


def is_float(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def samples_of(op):
    """Yield what `op.sample_inputs` does. That, and `torch.manual_seed`, read the call stack at each call,
    which would take over half of a sweep's time."""
    torch.default_generator.manual_seed(0)
    samples = iter(op.sample_inputs_func(op, "cpu", torch.float32, op.supports_autograd))
    while True:
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(SEED)
        if (sample := next(samples, None)) is None:
            return
        yield sample


def op_cases(samples, ops=op_db):
    for op in ops:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNINITIALISED):
            continue
        if op.full_name == ILL_POSED:
            continue
        found = list(samples_of(op))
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
    """Return up to `most` evenly spaced indices."""
    return sorted({index * count // min(count, most) for index in range(min(count, most))})


def prepared(arguments, inputs, low, stored):
    """Return fresh tensors with values that `low` holds, so that every run starts from the same numbers."""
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


def output_gradient(result):
    """Return seeded values that every format holds. With ones, the gradient of a softmax would be zero."""
    eighths = torch.randint(4, 17, result.shape, generator=torch.Generator().manual_seed(0))
    return (eighths / 8).to(result.dtype)


def run(case, arguments, context):
    """Return the results that are tensors, and then the gradients of the float arguments."""
    torch.default_generator.manual_seed(0)
    with context:
        results = [each for each in tree_leaves(case.function(arguments)) if isinstance(each, torch.Tensor)]
    wanted = [
        each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.requires_grad
    ]
    roots = [each for each in results if each.requires_grad and each.layout == torch.strided]
    gradients = []
    if case.differentiable and roots and wanted and not roots[0].is_cuda:
        seeds = list(map(output_gradient, roots))
        gradients = torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
    return [*results, *gradients]


def attempt(*arguments):
    try:
        return run(*arguments)
    except Exception as error:
        return error


def error_and_size(value, truth):
    """Return the largest error and the largest true magnitude, over the elements that should be finite."""
    if value is None and truth is None:
        return 0.0, 0.0
    # A gradient of None is one of zeros.
    value = torch.zeros_like(truth) if value is None else value
    truth = torch.zeros_like(value) if truth is None else truth
    if value.shape != truth.shape:
        return math.inf, 0.0
    is_fp16 = value.dtype is torch.float16
    wide = torch.complex128 if truth.is_complex() or value.is_complex() else torch.float64
    value, truth = (each.detach().to_dense().to(wide) for each in (value, truth))
    compared = truth.isfinite()
    if is_fp16 and not truth.is_complex():  # what it cannot hold rightly overflows or saturates
        compared &= (truth.abs() <= FP16_MAX) | ~(value * truth.sign() >= FP16_MAX)
    if not compared.any():
        return 0.0, 0.0
    error = (value - truth)[compared].abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return error.max().item(), truth[compared].abs().max().item()


def beyond_rounding(found, exact, low, roundings=16):
    """Return, by index, the error of each tensor that is off by more roundings of its own largest element."""
    errors = {}
    for index, (value, truth) in enumerate(zip(found, exact, strict=True)):
        error, size = error_and_size(value, truth)
        if error > max(roundings * torch.finfo(low).eps / 2 * size, FP32_NOISE):
            errors[index] = error
    return errors


def fault_in(found, exact, low, under_autocast):
    """Return what is wrong with amp's results, or None. `under_autocast()` gives PyTorch's, if they matter.

    A tensor is wrong if it is beyond sixteen roundings of its largest element, and also beyond twice the
    error that autocast makes in it. An exception is wrong unless autocast raises too.
    """

    def failed(results):
        return isinstance(results, Exception) or len(results) != len(exact)

    if failed(found):
        return None if failed(under_autocast()) else describe(found)
    for index, error in beyond_rounding(found, exact, low).items():
        native = under_autocast()
        allowed = 0.0 if failed(native) else 2 * error_and_size(native[index], exact[index])[0]
        if error > allowed:
            size = error_and_size(found[index], exact[index])[1]
            return f"tensor {index} of size {size:.3g} is off by {error:.3g}"
    return None


def describe(failure):
    return f"{type(failure).__name__}: {failure}"[:160]


def agrees_with_float64(case, found, inputs, low):
    arguments = prepared(case.arguments, inputs, low, False)
    arguments = tree_map(lambda each: each.double() if is_float(each) else each, arguments)
    exact = attempt(case, arguments, contextlib.nullcontext())
    if isinstance(found, Exception) or isinstance(exact, Exception) or len(found) != len(exact):
        return False
    return not beyond_rounding(found, exact, low)


def on_the_cpu(case):
    """Yield each setting with None, or with what went wrong."""
    for low, inputs in itertools.product(LOWS, INPUTS):
        exact = attempt(case, prepared(case.arguments, inputs, low, False), contextlib.nullcontext())
        if isinstance(exact, Exception):
            continue

        def under(context, low=low, inputs=inputs):
            return attempt(case, prepared(case.arguments, inputs, low, True), context)

        under_autocast = functools.cache(functools.partial(under, torch.autocast("cpu", low)))
        for device in (device for device, dtype in SETTINGS if dtype == low):
            found = under(amp.auto_cast(device=device, dtype=low))
            fault = fault_in(found, exact, low, under_autocast)
            if fault and agrees_with_float64(case, found, inputs, low):
                fault = None  # it is fp32 that is off
            yield (device, low, inputs), fault


@contextlib.contextmanager
def cuda_autocast(low):
    """Switch on the flags of CUDA autocast, which `torch.autocast("cuda")` leaves off without a GPU."""
    with torch.autocast("cuda", low, enabled=False, cache_enabled=False):
        torch.set_autocast_enabled("cuda", True)
        yield


def on_fake_cuda(case):
    """Yield each setting with None, or an exception that only amp raises. Fake tensors have no values."""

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
        yield ("fake cuda", low, inputs), describe(found) if failed else None


def sweep(cases, places):
    """Return how many cases ran, and a line for each fault."""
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
    print(*faults, f"{len(faults)} of {count} cases fail", sep="\n")
