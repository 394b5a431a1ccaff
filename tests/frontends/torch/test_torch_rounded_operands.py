"""A preview on the CPU rounds every operand that an accelerator's path rounds."""

import pytest
import torch
import torch.nn.functional as F

import amp
from amp.frontends.torch.plan.bindings import BINDINGS

BF16 = {"device": "gpu", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def sweep():
    """Import the databases, which takes seconds and freezes PyTorch's backend flags."""
    with torch.backends.__allow_nonbracketed_mutation():
        import op_database
        import rounded_operands

    def run(choose):
        cases = choose(op_database, rounded_operands)
        return op_database.sweep(cases, [rounded_operands.as_on_an_accelerator])

    return run


def has_primitive(op):
    return op.name.rpartition(".")[2] in BINDINGS


def test_the_ops_that_have_a_primitive(sweep, amp_kernels):
    def cases(database, operands):
        return operands.one_of_each_kind(database.op_cases(100, filter(has_primitive, database.op_db)))

    count, faults = sweep(cases)
    assert not faults and count > 500


def test_biases_class_weights_scalars_and_states(sweep, either_kernels):
    count, faults = sweep(lambda _, operands: operands.further_cases())
    assert not faults and count > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["op_cases", "module_cases"])
def test_every_op_and_module(sweep, amp_kernels, kind):
    count, faults = sweep(lambda database, operands: operands.one_of_each_kind(getattr(database, kind)(3)))
    assert not faults and count > 300


def test_second_derivatives_go_through_the_rounded_bias(either_kernels):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 6, 8).bfloat16().float()
    bias = 100 + torch.randn(6, 6)

    def curvature(attend, bias):
        bias = bias.clone().requires_grad_()
        (slope,) = torch.autograd.grad(attend(bias).float().sum(), bias, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), bias)[0]

    def exact(bias):
        return (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v

    found = curvature(amp.auto_cast(**BF16)(lambda bias: F.scaled_dot_product_attention(q, k, v, bias)), bias)
    rounded, whole = curvature(exact, bias.bfloat16().float()), curvature(exact, bias)
    assert (found - rounded).norm() < 2**-7 * rounded.norm() < (whole - rounded).norm() / 10


PRODUCTS = {
    "attention": (lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias), (1, 2, 8, 8), (8, 8)),
    "attention of three axes": (
        lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias),
        (2, 8, 8),
        (8, 8),
    ),
    "baddbmm": (torch.baddbmm, (2, 8, 8), (2, 8, 8), (2, 8, 8)),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_compiled_product_rounds_its_operands_and_their_gradients(amp_kernels, name, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    product, *shapes = PRODUCTS[name]
    compiled = torch.compile(lambda *operands: product(*operands).float(), backend=backend, fullgraph=True)
    operands = [torch.randn(shape) for shape in shapes]

    def run(operands):
        leaves = [each.clone().requires_grad_() for each in operands]
        with amp.auto_cast(**BF16):
            result = compiled(*leaves)
        return result, *torch.autograd.grad(result.sum(), leaves)

    found = run(operands)
    torch.testing.assert_close(found, run([each.bfloat16().float() for each in operands]), rtol=0, atol=0)
    assert all(torch.equal(each, each.bfloat16().float()) for each in (found[0], found[-1]))


def test_a_compiled_function_transform_takes_a_widened_product():
    torch.compiler.reset()
    slope = torch.func.grad(lambda x: torch.baddbmm(x, x, x).float().sum())
    with amp.auto_cast(**BF16):
        found = torch.compile(slope, backend="aot_eager", fullgraph=True)(torch.ones(1, 2, 2))
    assert torch.equal(found, torch.full((1, 2, 2), 5.0))
