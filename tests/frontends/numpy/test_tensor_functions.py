"""NumPy's functions on a `Tensor`: NumPy's values, and gradients by central differences."""

import numpy as np
import pytest
from helpers import FP16, FP32
from numpy_calls import ROWS, operands

import amp

DIFFERENTIABLE = """
np.split(a, 2, axis=1)[1]; np.split(a, [1, 3])[1]; np.array_split(a, 3)[0]; np.hsplit(a, 2)[0]
np.vsplit(a, 4)[2]; np.hstack([a, b]); np.hstack([v, 1.0]); np.vstack([a, v]); np.dstack([a, b])
np.column_stack([a, v]); np.append(a, v); np.append(a, b, 1); np.outer(a, v); np.inner(a, b); np.vdot(a, b)
np.tensordot(a, b); np.tensordot(a, b, 0); np.tensordot(a, b, ([0], [1])); np.kron(a, v)
np.dot(a, b.reshape(2, 4, 2)); np.dot(a, 2.0); a.dot(b); a.copy(); a.T.ravel(); np.tile(v, (2, 3))
np.repeat(a, 2, axis=0); np.roll(a, 1, 1); np.flip(a); np.fliplr(a); np.flipud(a); np.rot90(a); np.triu(a, 1)
np.tril(a); np.diag(a); np.diag(v, -1); np.diagflat(v); np.diagonal(a, 1); np.trace(a); np.delete(a, 1, 0)
np.resize(v, (3, 3)); np.sort(v[::-1]); np.sort(b, axis=0); np.take(a, ROWS, 1)
np.take(a, [5, 20], mode="clip")
np.pad(a, 1); np.pad(a, (1, 2), constant_values=3.0); np.pad(a, 2, "reflect"); np.diff(a); np.diff(a, 2, 0)
np.average(a); np.average(a, 0, v); np.average(a, weights=b); np.ptp(v); np.atleast_2d(v); np.atleast_3d(a)
np.matrix_transpose(b); np.logaddexp(a, v); np.exp2(a); np.fabs(a - 1.1); np.positive(a)
np.clip(h := a * a, 0.1, 2, out=h) * b
"""
WITHOUT_GRADIENT = """
np.allclose(a, b); np.allclose(a, a + 1e-9); np.isclose(a, b); np.array_equal(a, a); np.argsort(b)
np.nonzero(a > 1); np.count_nonzero(a > b); np.searchsorted(v, a); np.sign(a - b); np.floor(a); np.ceil(a)
np.round(a, 1); np.full_like(a, 3); np.logical_xor(a > 1, b > 1); np.clip(a, 0.2, 1, out=a)
np.add(a, v, out=np.zeros((4, 4))); np.add.at(a, ROWS, b) or a; np.add.at(z := np.zeros((4, 4)), ROWS, b) or z
"""


def expressions(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


def evaluate(expression, arrays):
    return eval(expression, {"np": np, "ROWS": ROWS, **dict(zip("abv", arrays, strict=True))})


@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE + WITHOUT_GRADIENT))
def test_values_are_numpys(expression):
    got, expected = evaluate(expression, map(amp.tensor, operands())), evaluate(expression, operands())
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE))
def test_gradients_are_the_slopes_of_numpys_values(expression):
    random, arrays = np.random.default_rng(0), [each.astype(np.float64) for each in operands()]
    tensors = [amp.tensor(each, requires_grad=True) for each in arrays]
    result = evaluate(expression, tensors)
    seed, steps = random.normal(size=result.shape), [1e-6 * random.normal(size=each.shape) for each in arrays]
    result.backward(np.asarray(seed))
    above, below = (
        evaluate(expression, [each + sign * step for each, step in zip(arrays, steps, strict=True)])
        for sign in (1, -1)
    )
    change = sum(
        (t.grad.numpy() * step).sum() for t, step in zip(tensors, steps, strict=True) if t.grad is not None
    )
    assert change == pytest.approx(np.sum((above - below) * seed) / 2, rel=1e-5)


def test_an_array_takes_a_tensor_in_place_unless_that_would_drop_a_gradient():
    for total in (np.ones(2, FP32), amp.asarray(np.ones(2, FP32))):
        before = total
        with amp.auto_cast(level="O2", use_promote=False):
            total += -amp.tensor(np.full(2, -(2.0**-12), FP16))
        assert total is before
        assert total.tolist() == [1 + 2.0**-12] * 2
        with pytest.raises(TypeError, match="drop its gradient"):
            total += amp.tensor([1.0, 1.0], requires_grad=True)


def test_an_array_beside_a_tensor_stays_on_the_tape():
    x, w = amp.asarray(operands()[0]), amp.tensor(operands()[1], requires_grad=True)
    (x @ w + np.dot(x, w) + x.dot(w)).sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), 3 * operands()[0].T @ np.ones((4, 4)))
