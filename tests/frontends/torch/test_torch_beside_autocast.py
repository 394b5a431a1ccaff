"""What runs under `torch.autocast` runs under amp."""

import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import amp

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
DEVICES = ["cpu", "gpu", "xpu2", "npu-910"]
needs_new_pytorch = pytest.mark.skipif(torch.__version__ < "2.13", reason="it calls newer ops of PyTorch")


def forward_events(run, **settings):
    events = []
    with amp.auto_cast(**settings), amp.observe(events.append):
        run()
    return [event for event in events if event.phase == "forward"]


@torch.library.custom_op("amp_tests::squared_length", mutates_args=())
def squared_length(x: torch.Tensor) -> torch.Tensor:
    return (x * x).sum()


squared_length.register_autocast("cpu", FP32)


@torch.library.custom_op("amp_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@pytest.mark.parametrize("device", DEVICES)
def test_another_librarys_autocast_rule_holds(device):
    x = torch.tensor([300.0, 300.0], dtype=HALF)
    with amp.auto_cast(device=device):
        assert squared_length(x).item() == 180000
        with amp.auto_cast(False):
            assert squared_length(x).item() == math.inf
        with torch.autocast("cuda", enabled=False):
            assert squared_length(x).item() == math.inf


def test_code_that_amp_cannot_see_trains_on_fresh_weights():
    """Like a C++ extension, it reaches PyTorch's kernels without passing a function mode."""
    layer, x, losses = nn.Linear(4, 1), torch.randn(16, 4), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(5):
        with amp.auto_cast(dtype="bfloat16"):
            with torch._C.DisableTorchFunction():
                out = layer(x)
            assert out.dtype == BF16 and not torch.is_autocast_cache_enabled()
            losses.append(out.square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 2
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("region", [torch.autocast, amp.autocast])
@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_a_models_own_region_means_what_it_means_on_cuda(region, device):
    x = torch.full((1, 1), 300.0)
    with warnings.catch_warnings(action="error"), amp.auto_cast(device=device):
        with region("cuda", dtype=FP32):
            assert (x.half() @ x.half()).item() == 90000
        with region("cuda"):
            assert (x @ x).dtype == HALF
        with region("cuda", dtype=BF16):
            assert (x @ x).dtype == BF16 and x.bfloat16().exp().dtype == FP32
        with region("cuda", enabled=False):
            assert (x @ x).dtype == FP32
            with region("cuda"):
                assert (x @ x).dtype == HALF
        assert (x @ x).dtype == HALF
    with (
        pytest.warns(UserWarning, match="CUDA is not available")
        if not torch.cuda.is_available()
        else region("cpu")
    ):
        torch.autocast("cuda")


def test_a_models_own_region_keeps_the_blocks_lists():
    x = torch.ones(2, 2)
    with amp.auto_cast(custom_black_list={"matmul"}), torch.autocast("cpu", BF16):
        assert (x @ x).dtype == FP32 and F.linear(x, x).dtype == BF16


def test_on_an_accelerator_only_its_own_regions_count():
    with FakeTensorMode(), amp.auto_cast():
        x = torch.empty(2, 2, device="cuda")
        with torch.autocast("cpu", enabled=False):
            assert (x @ x).dtype == HALF
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == FP32
        with torch.autocast("cuda", dtype=FP32):
            assert (x.half() @ x.half()).dtype == FP32


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_higher_order_ops_run(device, watched):
    q, k, v = torch.randn(3, 1, 2, 16, 16).unbind()
    bias, x = torch.randn(16), torch.randn(4, 4)
    expected = F.scaled_dot_product_attention(q, k, v, bias + torch.full((16, 16), -math.inf).triu(1))

    def attend():
        mask = create_block_mask(lambda b, h, row, column: row >= column, 1, 2, 16, 16, "cpu")
        return flex_attention(q, k, v, lambda score, b, h, row, column: score + bias[column], mask)

    with amp.auto_cast(device=device), amp.observe(lambda _: None) if watched else torch.no_grad():
        attended = attend()
        chosen = torch.cond(x.sum() < math.inf, lambda x: x @ x, lambda x: -(x @ x), (x,))
        with amp.auto_cast(False):
            torch.testing.assert_close(attend(), expected)
    assert str(attended.dtype)[6:] == amp.Policy(device).explain("attention").dtype and chosen.dtype == HALF
    torch.testing.assert_close(attended.float(), expected, atol=5e-3, rtol=5e-3)
    torch.testing.assert_close(chosen, (x.half().float() @ x.half().float()).half())


@needs_new_pytorch
def test_flex_attention_is_counted_and_can_be_listed():
    q = torch.randn(1, 2, 16, 8)
    (event,) = [each for each in forward_events(lambda: flex_attention(q, q, q)) if each.flops]
    assert (event.op, event.flops, event.outputs[0].dtype) == ("attention", 2 * 2 * 2 * 16 * 16 * 8, HALF)
    with amp.auto_cast(custom_black_list={"flex_attention"}):
        assert flex_attention(q.half(), q, q).dtype == FP32


def product_function(library, device_type, **options):
    class Product(torch.autograd.Function):
        @staticmethod
        @library.custom_fwd(device_type=device_type, **options)
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        @library.custom_bwd(device_type=device_type)
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    return Product.apply


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
@pytest.mark.parametrize("library", [torch.amp, amp])
def test_custom_functions_under_either_librarys_decorators(library, device_type):
    x, weight = (torch.full((1, 1), 300.0, dtype=dtype, requires_grad=True) for dtype in (HALF, FP32))
    with warnings.catch_warnings(action="error"):
        with amp.auto_cast(device="gpu"):
            wide = product_function(library, device_type, cast_inputs=FP32)(x, weight)
            low = product_function(library, device_type)(x / 100, weight)
        assert (wide.item(), low.item(), low.dtype) == (90000, 900, HALF)
        assert [each.item() for each in torch.autograd.grad(wide, [x, weight])] == [300, 300]
        assert [each.item() for each in torch.autograd.grad(low, [x, weight])] == [3, 3]


def test_backward_inside_the_block():
    class Plain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.saved_tensors[0].T, None

    x, weight, large = torch.ones(1, 1, requires_grad=True), torch.full((1, 1), 3.0), torch.full((1, 1), 1e6)
    with amp.auto_cast(custom_black_list={"linear"}):
        Plain.apply(x, weight).sum().backward()
        assert x.grad.item() == 3
        # PyTorch's autocast would run this product's derivative in fp16.
        assert torch.autograd.grad(F.linear(Plain.apply(x, weight), large / 100).sum(), x)[0].item() == 30000
        assert torch.autograd.grad(F.linear(x, large).sum(), x)[0].item() == 1e6


INDEX = torch.tensor([0, 2])
WRITES = {
    "mask": lambda target, values: target.__setitem__(torch.tensor([True, False, True]), values),
    "index": lambda target, values: target.__setitem__(INDEX, values),
    "index_add_": lambda target, values: target.index_add_(0, INDEX, values),
    "index_copy_": lambda target, values: target.index_copy_(0, INDEX, values),
    "scatter_": lambda target, values: target.scatter_(0, INDEX[:, None].expand(2, 2), values),
    "scatter_add_": lambda target, values: target.scatter_add_(0, INDEX[:, None].expand(2, 2), src=values),
    "masked_scatter_": lambda target, values: target.masked_scatter_(
        torch.tensor([[1], [0], [1]]) > 0, values
    ),
    "addmm_": lambda target, values: target.addmm_(torch.eye(3)[:, INDEX], values),
    "out": lambda target, values: torch.mm(torch.eye(3)[:, INDEX], values.detach(), out=target),
}


@pytest.mark.parametrize("dtypes", [(FP32, HALF), (HALF, FP32), (torch.float64, HALF)])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_converts_to_the_targets_dtype(write, dtypes):
    target = torch.zeros(3, 2, dtype=dtypes[0])
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=dtypes[1], requires_grad=True)
    with amp.auto_cast():
        WRITES[write](target, values)
    assert target.dtype == dtypes[0] and target.tolist() == [[1, 2], [0, 0], [3, 4]]
    if write != "out":
        assert torch.autograd.grad(target.sum(), values)[0].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("low", [HALF, BF16])
def test_ops_without_a_16_bit_kernel_give_fp32(low, level):
    twice, one = 2 * torch.eye(2, dtype=low), torch.ones(2)
    with amp.auto_cast(dtype=low, level=level, use_promote=level == "O1"):
        found = [torch.linalg.lstsq(twice, twice).solution, torch.lu(twice)[0], torch.linalg.inv(twice)]
        assert torch.linalg.matrix_rank(twice) == 2
        assert torch.view_as_complex(twice).tolist() == [2, 2j]
        assert torch.fft.rfft(twice[0]).dtype == torch.complex64
        assert torch.isclose(one.to(low), one).all() and torch.allclose(one, one.to(low))
        found += torch.meshgrid(one.to(low), one, indexing="ij")[:1]
    assert all(each.dtype == FP32 for each in found)
    assert [each[0, 0].item() for each in found] == [1, 2, 0.5, 1]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_unsound_16_bit_kernels_are_not_used(device):
    with amp.auto_cast(device=device):
        rotation = torch.matrix_exp(torch.tensor([[0.0, 1.0], [-1.0, 0.0]], dtype=HALF))
    torch.testing.assert_close(rotation[0], torch.tensor([math.cos(1), math.sin(1)]))
    stripes = (torch.arange(1000) % 2).bfloat16().view(1, 1, 1, -1)
    grid = torch.tensor([0.3125, 0.0], dtype=BF16).view(1, 1, 1, 2)
    pair = torch.tensor([9984.0, 9984.0], dtype=BF16, requires_grad=True)
    with amp.auto_cast(device=device, dtype=BF16):
        assert F.grid_sample(stripes, grid, align_corners=False).item() == 0.25
        total = torch.logcumsumexp(pair, 0).sum()
    assert torch.autograd.grad(total, pair)[0].tolist() == [1.5, 0.5]
    with amp.auto_cast(device=device, level="O2"):
        assert F.soft_margin_loss(torch.tensor([12.0], dtype=HALF), torch.tensor([-1.0], dtype=HALF)) == 12


def test_a_variance_that_the_device_would_overflow_is_named():
    x = nn.Linear(1, 2, bias=False)
    x.weight.data = torch.tensor([[0.0], [600.0]])

    def loss(model, batch):
        return model(batch).var(correction=0)

    with amp.auto_cast(device="cpu"):
        assert loss(x, torch.ones(1)).item() == 90000
    assert "var" in str(amp.diagnose(x, loss, [torch.ones(1)], policy=amp.Policy("gpu")))


def jagged(x):
    return torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)


ODD_PRODUCTS = {
    "vmap": lambda x, weight: torch.vmap(lambda row: F.linear(row, weight))(x),
    "vmap of grad": lambda x, weight: torch.vmap(torch.func.grad(lambda r: F.linear(r, weight).sum()))(x),
    "coo": lambda x, weight: torch.sparse.mm(x.to_sparse(), weight),
    "csr": lambda x, weight: x.to_sparse_csr() @ weight,
    "sparse by sparse": lambda x, weight: torch.sparse.mm(x.to_sparse(), weight.to_sparse()).to_dense(),
    "jagged": lambda x, weight: F.linear(jagged(x), weight).values(),
    "jacobian": lambda x, w: torch.autograd.functional.jacobian(lambda x: F.linear(x, w), x, vectorize=True),
}


@pytest.mark.parametrize("settings", [{}, {"custom_black_list": {"linear", "matmul"}}])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("product", ODD_PRODUCTS)
def test_batched_sparse_and_jagged_products(product, device, settings):
    x, weight = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    expected = ODD_PRODUCTS[product](x, weight)
    with amp.auto_cast(device=device, **settings):
        found = ODD_PRODUCTS[product](x, weight)
    torch.testing.assert_close(found.float(), expected, atol=1e-2, rtol=1e-2)
    if expected.requires_grad:
        gradients = [torch.autograd.grad(each.sum(), weight)[0] for each in (found, expected)]
        torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("product", ["vmap", "coo", "jagged"])
def test_they_saturate_too(product):
    with amp.auto_cast(device="npu-910"):
        assert ODD_PRODUCTS[product](torch.full((3, 4), 300.0), torch.full((4, 4), 300.0)).max() == 65504


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("device", DEVICES)
def test_a_traced_module_has_the_casts_and_can_be_saved(device):
    model, x, file = (
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)),
        torch.randn(3, 4),
        io.BytesIO(),
    )
    with amp.auto_cast(device=device, custom_black_list={"linear@0"}):
        torch.jit.save(torch.jit.trace(model, x, check_trace=False), file)
        expected = model(x)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(x), expected, atol=2e-3, rtol=2e-3)


@needs_new_pytorch
@pytest.mark.parametrize("device", DEVICES)
def test_grouped_products_are_cast_counted_and_nameable(device):
    x, experts = torch.randn(8, 16, requires_grad=True), torch.randn(2, 16, 8, requires_grad=True)
    offsets = torch.tensor([3, 8], dtype=torch.int32)
    expected = torch.cat([x[:3] @ experts[0], x[3:] @ experts[1]])
    (event,) = forward_events(lambda: F.grouped_mm(x, experts, offs=offsets), device=device)
    assert (event.flops, event.outputs[0].dtype) == (2 * 8 * 16 * 8, HALF)
    torch.testing.assert_close(event.outputs[0].float(), expected, atol=2e-2, rtol=1e-2)
    gradients = [
        torch.autograd.grad(each.square().sum(), experts)[0] for each in (event.outputs[0].float(), expected)
    ]
    torch.testing.assert_close(*gradients, atol=0.1, rtol=1e-2)
    with amp.auto_cast(device=device, custom_black_list={"grouped_mm"}):
        assert F.grouped_mm(x.half(), experts, offs=offsets).dtype == FP32


def test_scaled_products_keep_their_operands_and_are_counted():
    x, scale = torch.ones(16, 32).to(torch.float8_e4m3fn), torch.tensor(1e-6)
    (event,) = forward_events(
        lambda: torch._scaled_mm(x, x.T, scale, scale, out_dtype=FP32), level="O2", use_promote=False
    )
    assert (event.op, event.flops) == ("scaled_matmul", 2 * 16 * 32 * 16)
    assert event.outputs[0][0, 0].item() == pytest.approx(32e-12)


@needs_new_pytorch
@pytest.mark.filterwarnings("error:amp saw no op")
def test_products_that_amp_cannot_see_into_are_reported_as_unseen():
    x, weight, target = torch.randn(4, 8), torch.randn(8, 16), torch.randint(16, (4,))
    calls = {
        "project": lambda: project(x, weight),
        "cond": lambda: torch.cond(x.sum() < math.inf, lambda x: x @ weight, lambda x: -(x @ weight), (x,)),
        "fused loss": lambda: F.linear_cross_entropy(
            x, weight.T.contiguous(), target, options=nn.LinearCrossEntropyOptions()
        ),
        "plain loss": lambda: F.linear_cross_entropy(x, weight.T.contiguous(), target),
    }
    for name, call in calls.items():
        events = forward_events(call)
        counts = sum(each.flops for each in events), sum(each.unseen_flops for each in events)
        assert counts == ((1024, 0) if name == "plain loss" else (0, 1024)), name


def test_a_mask_object_is_not_cast():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    with amp.auto_cast():
        found = F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 5))
    expected = F.scaled_dot_product_attention(q, k, k, torch.ones(3, 5, dtype=torch.bool).tril(2))
    torch.testing.assert_close(found, expected.half(), atol=3e-3, rtol=3e-3)


class Quantised(torch.Tensor):
    """A weight of integers and a scale, which can do nothing but be multiplied."""

    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=FP32)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].integers.float()) * args[1].scale
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def test_a_subclass_with_its_own_ops_keeps_its_parts():
    weight, x = Quantised(torch.ones(2, 4, dtype=torch.int8), torch.full((2,), 1e-9)), torch.ones(3, 4)
    with torch.autocast("cpu", HALF):
        expected = F.linear(x, weight)
    (event,) = forward_events(lambda: F.linear(x, weight))
    assert torch.equal(event.outputs[0], expected) and event.unseen_flops == 2 * 3 * 4 * 2


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("device_type", ["mps", "xla", "hpu", "meta"])
def test_every_device_type_of_pytorch_is_accepted(device_type, enabled):
    x = torch.ones(2, 2)
    with amp.autocast(device_type, enabled=enabled):
        assert ((x @ x).dtype == FP32) != enabled
    assert amp.GradScaler(device_type, enabled=enabled).is_enabled() == enabled


def test_cuda_graphs_find_the_weight_cache_off():
    """`make_graphed_callables` refuses to capture while both of these are on."""
    with amp.autocast("cuda", cache_enabled=False):
        assert torch.ones(1).half().exp().dtype == FP32
        assert torch.is_autocast_enabled() and not torch.is_autocast_cache_enabled()


def test_a_checkpoint_keeps_a_models_own_region():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        with amp.auto_cast(), torch.autocast("cuda", dtype=BF16):
            out = run(x)
        assert out.dtype == BF16
        gradients.append(torch.autograd.grad(out.sum(), [x, layer.weight]))
    assert all(tree_map(torch.equal, *gradients))


def checkpoint_that_replays(device):
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x = function, x
            ctx.settings = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            return function(x)

        @staticmethod
        def backward(ctx, gradient):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad(), torch.autocast(device, *ctx.settings):
                result = ctx.function(x)
            result.backward(gradient)
            return None, x.grad

    return Checkpoint.apply


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_another_librarys_checkpoint_recomputes_under_the_policy(device, backward_inside):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
    torch.nn.init.constant_(model[0].bias, 300)
    x, gradients = torch.randn(4, 8, requires_grad=True), []
    for run in (lambda function, x: function(x), checkpoint_that_replays(device)):
        model.zero_grad()
        with amp.auto_cast(dtype="bfloat16", custom_black_list={"linear@0"}):
            loss = run(model, x).sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        gradients.append(model[0].weight.grad)
    assert torch.equal(*gradients) and not torch.is_autocast_enabled(device)


@pytest.mark.parametrize("library", [amp, torch.amp])
@pytest.mark.parametrize("compiled", [False, True])
def test_custom_fwd_casts_every_input_of_a_function_with_setup_context(library, compiled):
    class Square(torch.autograd.Function):
        @staticmethod
        @library.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(x):
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        @amp.custom_bwd if library is amp else lambda backward: backward
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    x = torch.tensor([300.0], dtype=torch.half, requires_grad=True)
    with amp.auto_cast():
        square = (
            torch.compile(lambda x: Square.apply(x), backend="aot_eager") if compiled else Square.apply
        )(x)
    square.backward()
    assert (square.item(), x.grad.item()) == (90000, 600)
