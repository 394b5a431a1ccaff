"""NumPy's own lists of functions, ufuncs and methods, on an `Array`, against NumPy on plain arrays."""

import contextlib
import inspect
import operator
import warnings

import numpy as np
import pytest
from helpers import BF16, FP16
from numpy.testing import overrides
from numpy_calls import COMMON, JOINING, JOINS, ONLY_SPECIAL, SPECIAL, UFUNC, operands

import amp

# Their arguments are integers, dates, strings or records.
NO_FLOATS = {
    *("busday_count", "busday_offset", "is_busday", "datetime_as_string", "packbits", "unpackbits"),
    *("ravel_multi_index", "unravel_index"),
}
NO_FLOAT_MODULES = ("recfunctions", "strings", "char")


def takes_only_like(function):
    """The creation functions are listed for `like=`, and never look at an array among their arguments."""
    return not hasattr(function, "_implementation") or "like : array_like" in (function.__doc__ or "")


FUNCTIONS = sorted(
    (
        each
        for each in overrides.get_overridable_numpy_array_functions()
        if each.__name__ not in NO_FLOATS
        and not any(word in (each.__module__ or "") for word in NO_FLOAT_MODULES)
        and not takes_only_like(each)
    ),
    key=lambda each: (each.__module__, each.__name__),
)
UFUNCS = sorted(
    (
        each
        for each in overrides.get_overridable_numpy_ufuncs()
        if any("f" in loop[:-3] for loop in each.types)
    ),
    key=lambda each: each.__name__,
)
# `tofile` needs a real file, and `resize` an array that owns its memory: tests of their own follow.
METHODS = [
    name
    for name, member in inspect.getmembers(np.ndarray, inspect.ismethoddescriptor)
    if name[0] != "_" and name not in ("tofile", "resize", "tostring")
]
OPERATORS = [
    prefix + name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
    for prefix in ("", "i")
] + ["neg", "pos", "abs", "lt", "le", "eq", "ne", "ge", "gt", "getitem", "setitem", "contains"]


def outcome(form, function, arrays):
    """The result, and the arrays afterwards, since a call may write to them."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        result = form(function, *arrays)
    return [None if getattr(function, "__name__", "") == "empty_like" else result, *arrays]


def assert_agrees(got, expected, step):
    """To the bit and the dtype if `step` is 0. Else to a few roundings of that size, in the largest value."""
    if isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for each, other in zip(got, expected, strict=True):
            assert_agrees(each, other, step)
    elif isinstance(expected, np.ndarray | np.generic):
        assert isinstance(got, np.ndarray) == isinstance(expected, np.ndarray)
        assert got.shape == expected.shape
        if not step or expected.dtype.kind not in "fc":
            assert got.dtype == expected.dtype
            assert np.asarray(got).tobytes() == expected.tobytes() or expected.dtype == object
        else:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            wide = np.asarray(got).astype(np.complex128)
            np.testing.assert_allclose(wide, expected, rtol=0, atol=4 * step * largest)
    elif isinstance(expected, str):
        assert got.lower() == expected.lower()
    else:
        assert got == expected


def check(function, forms, low_operands=True):
    """Returns how many of the forms NumPy accepts."""
    accepted = 0
    for number, form in enumerate(forms):
        try:
            expected = outcome(form, function, operands())
        except Exception:
            continue
        accepted += 1
        settings = [(np.float32, contextlib.nullcontext(), 0), (np.float32, amp.auto_cast(), 2.0**-11)]
        if low_operands:
            settings += [
                (FP16, contextlib.nullcontext(), 2.0**-11),
                (BF16, amp.auto_cast(dtype=BF16), 2.0**-8),
            ]
        for dtype, block, step in settings:
            arrays = amp.asarray([each.astype(dtype) for each in operands()])
            try:
                with warnings.catch_warnings(action="ignore"), block:
                    got = outcome(form, function, arrays)
                assert_agrees(got, expected, step)
            except Exception as error:
                error.add_note(f"form {number}, {np.dtype(dtype)}, {type(block).__name__}")
                raise
    return accepted


# Their answer is about the dtype or its bits.
OF_THE_DTYPE = {
    *("result_type", "min_scalar_type", "common_type", "can_cast", "array_repr", "array_str", "array2string"),
    *("spacing", "nextafter", "tobytes", "byteswap", "view", "conj", "conjugate"),
}


def forms_of(name):
    return SPECIAL.get(name, []) + ([] if name in ONLY_SPECIAL else COMMON)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: f"{each.__module__}.{each.__name__}")
def test_every_function(function):
    name = function.__name__
    accepted = check(function, forms_of(name), name not in OF_THE_DTYPE and name != "roots")
    assert accepted + (0 if name in ONLY_SPECIAL else check(function, JOINS, name in JOINING))


def test_roots_never_asks_the_protocol_and_so_refuses_16_bits():
    with pytest.raises(TypeError, match="float16 is unsupported"):
        np.roots(amp.asarray(operands()[2].astype(FP16)))


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda each: each.__name__)
def test_every_ufunc_with_its_methods_and_out(ufunc):
    assert check(ufunc, UFUNC, ufunc.__name__ not in OF_THE_DTYPE)


@pytest.mark.parametrize("name", METHODS)
def test_every_method(name):
    def call(array, *args, **kwargs):
        return getattr(array, name)(*args, **kwargs)

    forms = [lambda f, a, b, v: f(v.astype(int) % 2, [a[0], b[0]])] if name == "choose" else forms_of(name)
    assert check(call, forms, name not in OF_THE_DTYPE)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name):
    assert check(getattr(operator, name), [*COMMON, lambda f, a, b, v: f(a, None)])


def test_the_walk_is_wide():
    assert len(FUNCTIONS) > 250
    assert len(UFUNCS) > 70
    assert len(METHODS) > 45


def test_tofile_writes_the_values(tmp_path):
    amp.asarray(operands()[0]).tofile(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == operands()[0].tobytes()


def test_resizing_in_place_is_refused_as_for_any_view():
    with pytest.raises(ValueError, match="does not own its data"):
        amp.asarray(operands()[0]).resize(32)


@pytest.mark.parametrize("create", [lambda **k: np.ones(3, **k), lambda **k: np.array([1.0, 1, 1], **k)])
def test_like_gives_an_array(create):
    made = create(like=amp.asarray(operands()[0]))
    assert (type(made), made.tolist()) == (amp.Array, [1, 1, 1])
