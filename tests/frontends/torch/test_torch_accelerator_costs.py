"""On an accelerator amp launches no more kernels than `torch.autocast`, and no kept cast is ever stale."""

import contextvars
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cpus import cpu_with
from fake_cuda_steps import Kernels, conv_net, cuda_autocast, kernels_of_step, llama, normed_mlp, on_fake_cuda
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import amp
from amp.frontends.torch.plan import routes
from amp.frontends.torch.run import weight_casts

HALF = torch.float16


@pytest.fixture
def planned_for_accelerator(monkeypatch):
    """Plan calls on CPU tensors as if they were on an accelerator, so that there are values to check."""
    monkeypatch.setattr(routes, "is_on_accelerator", lambda call: True)
    with cpu_with("avx2"):  # which drops the remembered plans
        yield


def on_cuda(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="cuda")


def launched(block, function, *arguments):
    with Kernels() as kernels, block:
        result = function(*arguments)
    return kernels.names, result.dtype


@pytest.mark.parametrize(
    "op",
    [
        lambda h, w, s: F.softmax(h, -1),
        lambda h, w, s: h.log_softmax(-1),
        lambda h, w, s: h.sum(),
        lambda h, w, s: torch.sum(h, dim=0, keepdim=True),
        lambda h, w, s: h.prod(1),
        lambda h, w, s: torch.linalg.vector_norm(h),
        lambda h, w, s: h * s,
        lambda h, w, s: s - h,
        lambda h, w, s: h / torch.tensor(3.0),
        lambda h, w, s: F.linear(h, w),
        lambda h, w, s: F.layer_norm(h, (8,), w.select(0, 0)),
    ],
)
def test_an_op_launches_the_kernels_that_it_does_under_autocast(op):
    with FakeTensorMode():
        operands = on_cuda(4, 8), on_cuda(8, 8, dtype=torch.float32), on_cuda(dtype=torch.float32)
        assert launched(amp.auto_cast(), op, *operands) == launched(cuda_autocast(), op, *operands)


# Guarding a batch norm's running statistics takes five small kernels.
@pytest.mark.parametrize(("build", "guards"), [(llama, 0), (normed_mlp, 0), (conv_net, 2 * 5)])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_training_step_launches_no_more_kernels_than_under_autocast(level, build, guards):
    assert len(kernels_of_step(build, level)) <= len(kernels_of_step(build, "autocast")) + guards


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_generation_casts_each_weight_once(mode, level):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.inner = nn.Embedding(64, 8), nn.Linear(8, 8)

        def forward(self, token):
            return (self.inner(self.table(token)) @ self.table.weight.t()).argmax(-1)

        def generate(self, token, length):
            for _ in range(length):
                token = self(token)

    model = amp.decorate(Model(), level=level)
    with FakeTensorMode():
        model, token = on_fake_cuda(model), on_cuda(1, dtype=torch.long)
        amp.apply(model, amp.Policy(level=level))
        with mode(), Kernels() as kernels:
            model.generate(token, 10)
    assert kernels.cast <= sum(each.numel() for each in model.parameters()) + 10 * 3 * 8


def test_a_norm_with_float32_weights_is_not_run_again_in_backward(planned_for_accelerator):
    x, norm = torch.randn(4, 8).half().requires_grad_(), nn.LayerNorm(8)
    with Kernels() as kernels:
        with amp.auto_cast(level="O2"):
            result = norm(x)
        result.backward(result.detach())
    assert torch.equal(result, norm(x.float()).half())
    assert kernels.names.count("native_layer_norm") == 1


def test_an_embedding_sums_gradients_in_float32_and_never_widens_its_table(planned_for_accelerator):
    table, tokens = nn.Parameter(torch.randn(4096, 2).bfloat16()), torch.tensor([1] * 1000 + [4095])
    with Kernels() as kernels, amp.auto_cast(dtype="bfloat16"):
        rows = F.embedding(tokens, table, padding_idx=-1)
    rows.backward(torch.ones_like(rows))
    assert torch.equal(rows, table[tokens]) and kernels.cast < table.numel()
    assert table.grad[1].tolist() == [1000, 1000] and table.grad.count_nonzero() == 2


@pytest.mark.parametrize("trains", [False, True])
def test_a_scalar_tensor_is_not_rounded(trains, planned_for_accelerator):
    h, scale = torch.tensor([2.0**-10, -0.5], dtype=HALF, requires_grad=trains), torch.tensor(65536.0)
    with amp.auto_cast():
        results = [h * scale, scale * h, torch.add(h, scale, alpha=0.5), h / scale]
    expected = [h.float() * scale, h.float() * scale, h.float() + scale / 2, h.float() / scale]
    torch.testing.assert_close(results, [each.half() for each in expected], rtol=0, atol=0)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_follow_finite_batches_only(norm, planned_for_accelerator):
    ours, theirs = (norm(2, track_running_stats=True) for _ in range(2))
    x = torch.randn(4, 2, 3)
    theirs(x)
    with amp.auto_cast():
        for spoiler in (0, torch.inf, -torch.inf, torch.nan):
            ours(x + torch.tensor([[0], [spoiler]]))
    assert torch.equal(ours.running_mean, theirs.running_mean)
    assert torch.equal(ours.running_var, theirs.running_var)


def test_stochastic_updates_launch_as_many_kernels_for_many_weights_as_for_few():
    def second_step(layers):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.parameters())
        amp.decorate(model, optimizer, level="O2", dtype="bfloat16", updates="stochastic")
        for each in model.parameters():
            each.grad = torch.ones_like(each)
        optimizer.step()
        with Kernels() as kernels:
            optimizer.step()
        return [name for name in kernels.names if name != "_local_scalar_dense"]  # counts, on the host

    assert second_step(2) == second_step(8)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("features", "casts"), [(("neon", "onednn_bf16"), 0), (("neon",), 3)])
def test_an_arm_cpu_with_bf16_instructions_multiplies_in_bf16(features, casts):
    x = torch.ones(4, 4).bfloat16()
    with cpu_with(*features):
        names, _ = launched(amp.auto_cast(dtype="bfloat16"), torch.mm, x, x)
    assert names.count("_to_copy") == casts


EYE = torch.eye(4, dtype=HALF)


def read(weight):
    """Return the weight as a product in the block sees it."""
    return EYE @ weight


def fused_step(layer):
    layer.weight.grad = torch.ones(4, 4)
    torch.optim.Adam([layer.weight], lr=1, fused=True).step()


def foreach_step(layer):
    layer.weight.grad = torch.ones(4, 4)
    torch.optim.SGD([layer.weight], lr=1, foreach=True).step()


def write_through_another_tensor(layer):
    other = torch.empty(0)
    other.data = layer.weight
    other.add_(1)


WRITES = {
    "in place": lambda layer: nn.init.constant_(layer.weight, 3),
    "inference mode": torch.inference_mode()(lambda layer: layer.weight.add_(1)),
    "detached": lambda layer: layer.weight.detach()[1].add_(1),
    "data =": lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
    "data = its transpose": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "data.add_": lambda layer: layer.weight.data.add_(1),
    "data of a view": lambda layer: layer.weight[0].data.zero_(),
    "data of a state dict": lambda layer: layer.state_dict()["weight"].data.copy_(EYE),
    "another's data": write_through_another_tensor,
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": torch.randn(4, 4)}),
    "fused step": fused_step,
    "foreach step": foreach_step,
}


@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "on another thread"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_inside_the_block_is_seen(write, elsewhere, planned_for_accelerator):
    layer = nn.Linear(4, 4, bias=False)
    with amp.auto_cast():
        before = read(layer.weight).detach()
        with Kernels() as kernels:
            read(layer.weight)
        if elsewhere:
            writer = threading.Thread(target=WRITES[write], args=[layer])
            writer.start()
            writer.join()
        else:
            WRITES[write](layer)
        after = read(layer.weight)
    assert kernels.names == ["mm"]
    assert torch.equal(after, layer.weight.half()) and not torch.equal(after, before)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_write_through_a_lasting_alias_is_seen(made_inside, planned_for_accelerator):
    weight = nn.Parameter(torch.zeros(4, 4))
    alias = None if made_inside else weight.data
    with amp.auto_cast():
        read(weight)
        alias = weight.data if made_inside else alias
        for value in (1, 2):
            alias.fill_(value)
            assert read(weight)[0, 0] == value


def test_a_collective_or_a_graph_replay_drops_the_cast(planned_for_accelerator, monkeypatch):
    weight = nn.Parameter(torch.zeros(4, 4))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    monkeypatch.setattr(dist.ProcessGroup, "broadcast", lambda group, tensors: None)
    with amp.auto_cast(), Kernels() as kernels:
        read(weight)
        dist.ProcessGroup.broadcast(None, [weight])
        read(weight)
        torch.cuda.CUDAGraph.replay(None)
        read(weight)
    assert kernels.names.count("_to_copy") == 3


def test_no_cast_is_shared_with_another_stream_or_a_captured_graph(planned_for_accelerator, monkeypatch):
    weight, casts = nn.Parameter(torch.zeros(4, 4)), []
    with amp.auto_cast():
        for stream in [(0, False), (0, True), (1, True), (1, False), (0, False), (1, False)]:
            monkeypatch.setattr(weight_casts, "_stream_of", lambda device, stream=stream: stream)
            with Kernels() as kernels:
                read(weight)
            casts.append(kernels.names.count("_to_copy"))
    assert casts == [1, 1, 1, 1, 0, 0]


def test_views_of_a_weight_are_told_apart(planned_for_accelerator):
    weight = nn.Parameter(torch.randn(4, 4))
    views = [torch.t, lambda w: w, lambda w: w[:, :2], lambda w: w[:, 2:]] * 2
    with torch.no_grad(), amp.auto_cast():
        assert all(torch.equal(read(view(weight)), view(weight).half()) for view in views)
        with amp.auto_cast(dtype="bfloat16"):
            assert torch.equal(read(weight), weight.bfloat16())


@pytest.mark.parametrize("first", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_loop_saves_its_weight_once_and_sums_its_gradients_in_float32(first, planned_for_accelerator):
    weight, x = nn.Parameter(torch.randn(4, 4)), EYE.clone().requires_grad_()
    with amp.auto_cast():
        with first():
            read(weight)
        products = [x @ weight for _ in range(5)]
        assert len({each.grad_fn._saved_mat2.data_ptr() for each in products}) == 1
        seeds = [torch.full((4, 4), each, dtype=HALF) for each in (1, 1, 4096, 1, 1)]  # fp16 loses the ones
        torch.autograd.backward(products, seeds)
        read(weight).backward(seeds[0])
    assert torch.equal(weight.grad, torch.full((4, 4), 4101.0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_the_same_gradients(reentrant, planned_for_accelerator):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)

    def gradient(run):
        layer.zero_grad()
        with amp.auto_cast():
            loss = run(lambda h: layer(layer(h)), layer(x)).sum()
        loss.backward()
        return layer.weight.grad

    plain = gradient(lambda function, h: function(h))
    torch.testing.assert_close(gradient(lambda *call: checkpoint(*call, use_reentrant=reentrant)), plain)


def test_tracers_and_tangents_follow_each_use(planned_for_accelerator):
    weight = nn.Parameter(torch.zeros(4, 4))
    with amp.auto_cast():
        read(weight)
        graph = make_fx(read)(weight)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(read(forward_ad.make_dual(weight, torch.eye(4)))).tangent
    assert torch.equal(graph(torch.eye(4)), EYE) and torch.equal(tangent, EYE)


def test_nothing_outlives_the_block_or_the_weight(planned_for_accelerator):
    def cast_of(weight):
        with torch.no_grad(), Kernels() as kernels:
            read(weight)
        (copy,) = (result for func, *_, result in kernels.calls if func is torch.ops.aten._to_copy.default)
        kernels.calls.clear()
        return StorageWeakRef(copy.untyped_storage())

    weight, patched = nn.Parameter(torch.zeros(4, 4)), (torch.Tensor, dist.ProcessGroup, torch.cuda.CUDAGraph)
    attributes = [dict(vars(each)) for each in patched]
    with amp.auto_cast():
        kept, inside = cast_of(weight), contextvars.copy_context()
        assert not kept.expired() and cast_of(nn.Parameter(torch.zeros(4, 4))).expired()
        offloaded = nn.Parameter(torch.zeros(4, 4))
        earlier = cast_of(offloaded)
        offloaded.data = torch.empty(0)
        assert earlier.expired()
    inside.run(weight_casts.cast_once, weight, HALF)  # as a task that has outlived the block
    assert kept.expired() and [dict(vars(each)) for each in patched] == attributes
