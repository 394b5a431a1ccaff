"""`torch.compile` inside `auto_cast`, around it, and of a model from `amp.apply`."""

import asyncio
import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from architectures import COMPILED, build
from functorch.compile import aot_module_simplified, make_boxed_func
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import amp

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
POLICIES = [
    amp.Policy(),
    amp.Policy(dtype="bfloat16"),
    amp.Policy(custom_black_list={"linear@2"}),
    amp.Policy("xpu2"),
    amp.Policy("gpu", level="O2", use_promote=False),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def gradients(model, result):
    return torch.cat([each.flatten() for each in torch.autograd.grad(result.sum(), list(model.parameters()))])


def inside(model, policy, compile_):
    return amp.auto_cast(policy=policy)(compile_(model))


def around(model, policy, compile_):
    def run(*args, **kwargs):
        with amp.auto_cast(policy=policy):
            return model(*args, **kwargs)

    return compile_(run)


def around_a_decorator(model, policy, compile_):
    return compile_(amp.auto_cast(policy=policy)(lambda *args, **kwargs: model(*args, **kwargs)))


def applied(model, policy, compile_):
    return compile_(amp.apply(model, policy))


WAYS = [inside, around, around_a_decorator, applied]


def whole(backend="aot_eager", **options):
    return lambda function: torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", WAYS)
def test_each_policy_gets_one_graph_with_eager_modes_bits(way, backend):
    model, x, counter = network(), torch.randn(3, 8), CompileCounterWithBackend(backend)
    for count, policy in enumerate(POLICIES[: 3 if backend == "eager" else None], 1):
        with amp.auto_cast(policy=policy):
            expected = amp.apply(model, None)(x)
        compiled = way(model, policy, whole(counter))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(amp|auto_cast|entry|hooks)")
            results = [compiled(x) for _ in range(3)]
        assert counter.frame_count == count
        assert results[-1].dtype == expected.dtype and torch.equal(results[-1], expected)
        assert torch.equal(gradients(model, results[-1]), gradients(model, expected))
        assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


def test_a_graph_is_never_reused_under_another_setting():
    model, x = network(), torch.ones(1, 8)
    compiled, low = whole()(model), torch.ones(1, dtype=HALF)
    assert compiled(x).dtype == FP32
    with amp.auto_cast():
        assert compiled(x).dtype == HALF
        with amp.auto_cast(False):
            assert compiled(x).dtype == FP32
        with torch.autocast("cuda", enabled=False):
            assert compiled(x).dtype == FP32
        with torch.autocast("cuda", BF16):
            assert compiled(x).dtype == BF16
    assert compiled(x).dtype == FP32
    softmax = whole()(amp.auto_cast()(lambda x: x.softmax(0)))
    assert softmax(low).dtype == HALF
    amp.set_device("gpu")
    assert softmax(low).dtype == FP32


def test_tasks_that_share_a_compiled_model_keep_their_own_policies():
    compiled, x = whole()(network()), torch.ones(1, 8)

    async def task(entries):
        with amp.auto_cast(custom_black_list=entries):
            await asyncio.sleep(0)
            return compiled(x).dtype

    async def both():
        return await asyncio.gather(task({"linear"}), task(set()))

    assert asyncio.run(both()) == [FP32, HALF]


def test_blocks_that_are_compiled_one_by_one_keep_their_paths():
    class Block(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight)

    model, seen = nn.Sequential(*[Block(4, 4) for _ in range(3)]), []
    for block in model:
        block.compile(backend="aot_eager")
    with amp.auto_cast(custom_black_list={"linear@1"}, model=model):
        for block in model:
            seen.append(block(torch.ones(4)).dtype)
        function = whole()(lambda block, x: block(x))
        seen += [function(block, torch.ones(4)).dtype for block in model]
    assert seen == [HALF, FP32, HALF] * 2


@pytest.mark.parametrize("way", WAYS)
def test_backward_of_a_product_that_was_kept_in_fp32_stays_there(way):
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False)), torch.full((1, 1), 1e6)
    result = way(model, amp.Policy(custom_black_list={"linear@0"}), whole())(x)
    assert gradients(model, result).item() == 1e6


class Awkward(nn.Module):
    """One of each thing that the compiler handles apart."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.25, batch_first=True)
        self.net, self.convolution = network(), nn.ConvTranspose1d(3, 4, 3, stride=2)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        h = self.attention(x, x, x, need_weights=False)[0]
        h = checkpoint(self.net, h, use_reentrant=False)
        h = (1 / (h.abs() + 1)).masked_fill(x[..., :4] > 1, -1e9).softmax(-1)
        with torch.autocast("cpu", enabled=False):
            exact = h.float() @ self.net[2].weight
        written = torch.zeros(2, 3, 3)
        written[:, torch.tensor([0, 2])] = torch.einsum("bik,bjk->bij", exact, exact)[:, :2] / 7e4 * 7e4
        return self.norm(self.convolution(written)).tanh().unflatten(1, (2, 2)) @ exact[0, 0, :7]


@pytest.mark.parametrize("way", [inside, applied])
@pytest.mark.parametrize("device", ["cpu", "xpu2"])
def test_checkpoints_composites_guards_fills_and_dropout(way, device):
    model, x = Awkward(), torch.randn(2, 3, 8)
    policy = amp.Policy(device, custom_black_list={"linear@net.2", "linear@attention"})
    twin, runs = copy.deepcopy(model), []
    for module, run in (
        (model, amp.auto_cast(policy=policy)(model.__call__)),
        (twin, way(twin, policy, whole())),
    ):
        torch.manual_seed(1)
        result = run(x)
        runs.append((result, gradients(module, result.float() ** 2), module.norm.running_var))
    torch.testing.assert_close(*runs, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("library", [torch.amp, amp])
@pytest.mark.parametrize("way", [inside, around])
def test_custom_functions(way, library):
    class Square(torch.autograd.Function):
        @staticmethod
        @library.custom_fwd(device_type="cpu", cast_inputs=FP32)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @library.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            return 2e3 * gradient @ ctx.saved_tensors[0] / 1e3

    x = torch.full((1, 1), 300.0, dtype=HALF, requires_grad=True)
    result = way(lambda x: Square.apply(x), amp.Policy(), whole())(x)
    assert result.item() == 90000 and torch.autograd.grad(result, x)[0].item() == 600


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_break_changes_nothing(way):
    class Broken(nn.Linear):
        def forward(self, x):
            h = F.linear(x, self.weight)
            torch._dynamo.graph_break()
            return F.linear(h, self.weight)

    model, x = nn.Sequential(Broken(4, 4), Broken(4, 4)), torch.randn(2, 4)
    policy = amp.Policy(custom_black_list={"linear@1"})
    expected = amp.auto_cast(policy=policy)(model.__call__)(x)
    compiled = way(model, policy, lambda function: torch.compile(function, backend="aot_eager"))
    assert all(torch.equal(compiled(x), expected) for _ in range(2)) and expected.dtype == FP32
    assert not amp.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.fixture
def said(monkeypatch):
    messages = []
    monkeypatch.setattr(
        "amp.frontends.torch.compiled.planning.warn_once", lambda message, _: messages.append(message)
    )
    return messages


@pytest.mark.parametrize("way", WAYS)
def test_under_an_observer_it_runs_eagerly_and_says_so_and_compiles_again_afterwards(way, said):
    counter, events = CompileCounterWithBackend("aot_eager"), []
    compiled = way(nn.Sequential(nn.Linear(1, 1)), amp.Policy(), whole(counter))
    for count in (0, 1):
        with amp.observe(events.append):
            compiled(torch.ones(1))
        assert counter.frame_count == count
        compiled(torch.ones(1))
    assert [(event.op, event.module) for event in events] == [("linear", "0")] * 2
    assert counter.frame_count == 1 and "runs eagerly" in said[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_saturating_device_runs_eagerly_and_says_so(way, said):
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False)), torch.full((1, 1), 300.0)
    model[0].weight.data.fill_(300)
    if way is not inside:
        with pytest.raises(Exception, match="runs eagerly; drop fullgraph"):
            way(model, amp.Policy("npu-910"), whole())(x)
    compile_ = functools.partial(torch.compile, backend="aot_eager", fullgraph=way is inside)
    assert way(model, amp.Policy("npu-910"), compile_)(x).item() == 65504
    assert "runs eagerly" in said[0]


def test_sizes_can_stay_symbolic():
    model, counter = (
        nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled, counts = inside(model, amp.Policy(), whole(counter, dynamic=True)), []
    for length in (3, 5, 9):
        x = torch.randn(2, length, 8)
        with amp.auto_cast():
            torch.testing.assert_close(compiled(x), model(x), atol=5e-3, rtol=5e-3)
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@pytest.mark.parametrize("way", [inside, applied])
def test_an_accelerators_graph_holds_only_pytorchs_ops(way):
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
    with FakeTensorMode(), torch.no_grad():
        shapes = {name: each.shape for name, each in model.named_parameters()}
        for name, shape in shapes.items():
            layer, _, attribute = name.partition(".")
            setattr(model[int(layer)], attribute, nn.Parameter(torch.empty(shape, device="cuda"), False))
        policy = amp.Policy(custom_black_list={"linear@1"})
        assert way(model, policy, whole(record))(torch.empty(3, 8, device="cuda")).dtype == HALF
    (graph,) = graphs
    functions = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert {each.__module__.partition(".")[0] for each in functions} <= {"torch", "_operator"}
    assert "amp" not in {getattr(each, "namespace", None) for each in functions}
    linears = [node for node in graph.graph.nodes if node.target is F.linear]
    assert [node.meta["example_value"].dtype for node in linears] == [HALF, FP32, HALF]


def results_of_modules(model):
    """Make each module without children hand back its result, so that a graph must keep them all."""
    results = []
    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, result: results.append(result))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_real_models_compile_whole_with_inductor(name):
    model, batch = build(name, dropout_rate=0.0)  # T5's, for which Inductor would draw other masks
    policy = amp.Policy(custom_black_list={COMPILED[name]})
    with amp.auto_cast(policy=policy):
        loss = model(**batch).loss
    exact = copy.deepcopy(model).double()
    wide = {key: each.double() if each.is_floating_point() else each for key, each in batch.items()}
    truth, eager = gradients(exact, exact(**wide).loss), gradients(model, loss * 256) / 256
    counter = CompileCounterWithBackend("inductor")
    compiled, scaler = inside(model, policy, whole(counter)), amp.GradScaler(init_scale=256.0)
    found = gradients(model, compiled(**batch).loss * 256) / 256
    assert (found - truth).norm() < 2 * (eager - truth).norm()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(20):
        losses.append(compiled(**batch).loss)
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert counter.frame_count == 1 and losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_real_models_have_eager_modes_dtypes(name):
    model, batch = build(name)
    policy, graphs = amp.Policy("gpu", custom_black_list={COMPILED[name]}), []

    def record(graph, inputs):
        graphs.append(graph)
        return aot_module_simplified(graph, inputs, lambda graph, _: make_boxed_func(graph))

    results, events = results_of_modules(model), []
    with amp.auto_cast(policy=policy), amp.observe(events.append):
        model(**batch)
    count = len(results)
    inside(model, policy, whole(record))(**batch)
    dtypes = [each.dtype for each in results if isinstance(each, torch.Tensor)]
    assert len(results) == 2 * count and dtypes[: len(dtypes) // 2] == dtypes[len(dtypes) // 2 :]
    products = {torch.ops.amp.product.default, F.linear, F.conv2d, torch.Tensor.matmul, torch.matmul}
    products.add(torch.ops.amp.product_with_dropout.default)  # which also returns its mask
    nodes = [node for node in graphs[0].graph.nodes if node.target in products or node.target == "matmul"]
    expected = [event.outputs[0].dtype for event in events if event.flops]
    found = [tree_leaves(node.meta["example_value"])[0].dtype for node in nodes]
    assert found == expected and {HALF, FP32} <= set(expected)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [lambda x: x.amax(1), torch.min])
def test_inductor_finds_the_extreme_of_a_sum_in_backward(reduce):
    first, second, x = nn.Linear(8, 16), nn.Linear(8, 16), torch.randn(32, 8)

    def run(x):
        with amp.auto_cast():
            return reduce(first(x) + second(x))

    torch.testing.assert_close(gradients(first, torch.compile(run)(x)), gradients(first, run(x)))


def test_a_compiled_block_sees_an_edit_of_its_policy_file(tmp_path):
    path, x = str(tmp_path / "policy.toml"), torch.ones(2, 2)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run(x):
        with amp.auto_cast(policy=path):
            return x @ x

    for dtype in (HALF, BF16, HALF):
        amp.Policy(dtype=dtype).save(path)
        assert run(x).dtype == run(x).dtype == dtype
