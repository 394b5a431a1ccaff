import copy
import gc
import itertools
import weakref

import numpy as np
import pytest
from helpers import FP16, FP32, TARGETS, assert_same_bits, randn
from hypothesis import given
from hypothesis import strategies as st

import amp
import amp.nn.functional as F
from amp import nn
from amp.kernels.memory import BufferPool
from amp.memory import planning


class Block(nn.Module):
    def __init__(self, width):
        self.up, self.norm, self.down = (
            nn.Linear(width, 4 * width),
            nn.BatchNorm1d(4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        hidden = F.dropout(F.gelu(self.norm(self.up(x))), 0.2, self.training)
        if hidden[0, 0].item() > 0:  # control flow that depends on the data and on the dropout mask
            hidden = amp.tanh(hidden)
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, recomputing=False, width=48, depth=3):
        amp.manual_seed(0)
        self.blocks, self.recomputing = nn.ModuleList(Block(width) for _ in range(depth)), recomputing

    def forward(self, x):
        for block in self.blocks:
            x = amp.recompute(block, x) if self.recomputing else block(x)
        return x


def loss_of(model, x):
    return model(x).square().mean()


def history(model, **casting):
    """Every loss, gradient and buffer over steps with changing batch sizes."""
    optimizer, scaler, seen = amp.optim.AdamW(model.parameters()), amp.GradScaler(init_scale=256.0), []
    amp.manual_seed(1)
    for step, rows in enumerate([200, 7, 333, 200]):
        with amp.auto_cast(**casting):
            loss = loss_of(model, randn(rows, 48, seed=step))
        scaler.scale(loss).backward()
        seen += [loss.numpy(), *(p.grad.numpy().copy() for p in model.parameters())]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return seen + list(model.state_dict().values())


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_reuse_and_recompute_change_no_bit(device, dtype):
    casting = {
        "device": device,
        "dtype": dtype,
        "custom_black_list": {"linear@blocks.1.up"},
        "custom_white_list": {"gelu"},
    }
    limit = amp.memory.set_pool_limit(0)
    try:
        expected = history(Stack(), **casting)
    finally:
        amp.memory.set_pool_limit(limit)
    for model in (Stack(), Stack(recomputing=True)):
        for actual, wanted in zip(history(model, **casting), expected, strict=True):
            assert_same_bits(actual, wanted)
        assert model.blocks[0].norm.num_batches_tracked.item() == 4


def test_recompute_drops_activations_and_handles_several_outputs():
    x, hidden, calls = amp.tensor(randn(4), requires_grad=True), [], []

    def function(value, *, factor):
        calls.append(factor)
        inner = amp.exp(value)
        hidden.append(weakref.ref(inner.numpy()))
        return {"a": inner * factor, "b": amp.recompute(amp.sin, inner)}

    out = amp.recompute(function, x, factor=3.0)
    assert hidden[0]() is None
    (out["a"] + out["b"]).sum().backward()
    e = np.exp(x.numpy())
    np.testing.assert_allclose(x.grad.numpy(), 3 * e + np.cos(e) * e, rtol=1e-5)
    assert calls == [3.0, 3.0]


def test_recompute_refuses_a_second_run_that_would_differ():
    model, x = Block(4), amp.tensor(randn(3, 4), requires_grad=True)
    loss = amp.recompute(model, x).sum()
    model.eval()
    with pytest.raises(RuntimeError, match="other ops the second time"):
        loss.backward()
    loss = amp.recompute(model, x).sum()
    with amp.no_grad():
        model.up.bias += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_backward_frees_each_buffer_and_a_second_one_raises():
    x = amp.tensor(randn(4), requires_grad=True)
    hidden = amp.exp(x)
    kept = weakref.ref(hidden.numpy())
    loss = (hidden * 2).sum()
    del hidden
    loss.backward(retain_graph=True)
    assert kept() is not None
    loss.backward()
    assert kept() is None
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    np.testing.assert_allclose(x.grad.numpy(), 4 * np.exp(x.numpy()), rtol=1e-6)


def test_the_tape_keeps_only_what_a_gradient_needs_in_16_bits():
    from amp.frontends.numpy.tape import saved_arrays

    layer, x = nn.Linear(8, 8), amp.tensor(randn(3, 8), requires_grad=True) * 1
    with amp.auto_cast(device="gpu"):
        hidden = layer(x)
        results = {"linear": hidden, "add": hidden + x, "dropout": F.dropout(hidden), "log": amp.log(hidden)}
    owned = {id(p.numpy()) for p in layer.parameters()}
    kept = {
        op: [a.dtype for a in saved_arrays(y._node.backward) if id(a) not in owned]
        for op, y in results.items()
    }
    assert kept == {"linear": [FP16], "add": [], "dropout": [], "log": [FP16]}


@pytest.mark.parametrize(
    "change", [lambda y: y.add_(1), lambda y: y.detach()[1:].zero_(), lambda y: y.__setitem__(0, 5.0)]
)
def test_changing_a_saved_tensor_raises(change):
    y = amp.exp(amp.tensor(randn(4), requires_grad=True))
    loss = y.sum()
    change(y)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_reachable_buffer_is_never_reused():
    x = amp.tensor(randn(300, 300))
    held = [
        (x * 2).numpy()[5:, ::2].T,
        (x * 3)[7],
        memoryview((x * 4).numpy()),
        (x * 5).numpy().view(np.uint8),
    ]
    before = [np.array(np.asarray(each)) for each in held]
    for _ in range(8):
        _ = x * 0
    for each, values in zip(held, before, strict=True):
        np.testing.assert_array_equal(np.asarray(each), values)


def test_a_dead_buffer_is_reused_for_another_dtype_and_shape():
    pool = BufferPool()
    address = pool.lend((512, 256), FP32, None, 1 << 19).ctypes.data
    assert pool.lend((1000, 250), FP16, None, 500_000).ctypes.data == address


@given(st.lists(st.tuples(st.integers(1 << 16, 1 << 21), st.integers(0, 4)), max_size=40))
def test_the_pool_stays_bounded_and_loans_never_overlap(requests):
    pool, alive, most = BufferPool(), [], 0
    for size, keep in requests:
        del alive[keep:]
        alive.insert(0, pool.lend((size,), np.dtype(np.uint8), None, size))
        most = max(most, pool.in_use)
        assert pool.in_use + pool.idle <= most * (1 + pool.slack)
        assert not any(np.shares_memory(alive[0], other) for other in alive[1:])


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps_with_varying_shapes():
    import tracemalloc

    from amp.kernels.memory import POOL

    def totals_of_a_run():
        model, scaler = Stack(recomputing=True, depth=1), amp.GradScaler()
        optimizer, data = amp.optim.AdamW(model.parameters()), randn(400, 48)
        for step, rows in enumerate(np.random.default_rng(0).integers(2, 400, 2000), 1):
            with amp.auto_cast():
                loss = loss_of(model, data[:rows])
            scaler.scale(loss).backward()
            scaler.minimize(optimizer)
            optimizer.zero_grad()
            if step % 1000 == 0:
                gc.collect()
                yield tracemalloc.get_traced_memory()[0] + POOL.reset_peak() + POOL.idle

    list(totals_of_a_run())  # one kernel is first needed late in the run, and compiling it takes memory
    tracemalloc.start()
    try:
        totals = list(totals_of_a_run())
    finally:
        tracemalloc.stop()
    assert totals[1] - totals[0] < 400_000  # under one activation, and 400 bytes a step


@given(st.data())
def test_the_planner_finds_the_cheapest_plan_that_fits(data):
    demands = data.draw(st.lists(st.integers(0, 60), min_size=6, max_size=6))
    spans = [(0, 2), (0, 1), (1, 2), (2, 5), (2, 3), (3, 5), (5, 6)]
    blocks = [
        planning.Candidate(str(span), *span, data.draw(st.integers(1, 9)), data.draw(st.integers(1, 20)))
        for span in spans
    ]
    limit = data.draw(st.integers(0, 60))

    def fits(chosen):
        disjoint = all(a.stop <= b.start or b.stop <= a.start for a, b in itertools.combinations(chosen, 2))
        return disjoint and all(
            d - sum(b.saving for b in chosen if b.stop <= i) <= limit for i, d in enumerate(demands)
        )

    subsets = (chosen for n in range(8) for chosen in itertools.combinations(blocks, n))
    least = min((sum(block.work for block in chosen) for chosen in subsets if fits(chosen)), default=None)
    plan = planning.cheapest(demands, blocks, limit)
    assert (plan and plan.work) == least


def test_memory_optimize_meets_budgets_with_less_work_for_looser_ones():
    model, x = Stack(depth=6), randn(1024, 48)
    optimizer, state, random = (
        amp.optim.Adam(model.parameters()),
        model.state_dict(),
        amp.frontends.numpy.random.get_state(),
    )
    with amp.auto_cast():
        least = amp.memory_optimize(model, loss_of, x, optimizer=optimizer)
        middle = amp.memory_optimize(
            model, loss_of, x, (least.before.peak + least.after.peak) / 2, optimizer=optimizer
        )
        loose = amp.memory_optimize(model, loss_of, x, 2 * least.before.peak, optimizer=optimizer)
        with pytest.warns(UserWarning, match="smallest that can"):
            impossible = amp.memory_optimize(model, loss_of, x, 1000, optimizer=optimizer)
    weights = sum(p.size * 4 for p in model.parameters())
    assert (least.before.gradients, least.before.optimizer_state, least.before.master_weights) == (
        weights,
        2 * weights,
        0,
    )
    assert least.after.peak < 0.7 * least.before.peak
    assert middle.fits
    assert 0 == loose.extra_work < middle.extra_work < least.extra_work
    assert not impossible.fits
    assert impossible.after.peak == pytest.approx(least.after.peak, rel=0.05)
    assert "cannot be met" in str(impossible)

    assert amp.frontends.numpy.random.get_state() == random
    assert all(p.grad is None for p in model.parameters())
    for name, values in model.state_dict().items():
        assert_same_bits(values, state[name])
    for actual, expected in zip(history(model), history(Stack(depth=6)), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("loss_fn", "budget", "message"),
    [
        (loss_of, "2GB", "number of bytes"),
        (loss_of, -1, "number of bytes"),
        (lambda model, x: model(x), None, "scalar"),
    ],
)
def test_memory_optimize_refuses_bad_input(loss_fn, budget, message):
    with pytest.raises(ValueError, match=message):
        amp.memory_optimize(Stack(), loss_fn, randn(4, 48), budget)


def test_pytorch_models_are_sent_to_its_own_checkpointing():
    import torch

    with pytest.raises(TypeError, match=r"works on amp\.nn models.*torch\.utils\.checkpoint"):
        amp.recompute(torch.nn.ReLU(), torch.ones(1))


def test_a_flat_sequential_is_recomputed_in_runs_of_layers():
    def build():
        amp.manual_seed(0)
        return nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Linear(48, 48), nn.BatchNorm1d(48), nn.GELU()))
        )

    model = build()
    with amp.auto_cast():
        report = amp.memory_optimize(model, loss_of, randn(4096, 48))
    assert report.recomputed[0].startswith("[0:")
    assert report.after.activations < 0.5 * report.before.activations
    for actual, expected in zip(history(copy.deepcopy(model)), history(build()), strict=True):
        assert_same_bits(actual, expected)


def test_arrays_in_reference_cycles_do_not_pile_up():
    pool = BufferPool()
    for _ in range(64):  # pages that are never touched take no memory
        cycle = [pool.lend((1 << 26,), np.dtype(np.uint8), None, 1 << 26)]
        cycle.append(cycle)
    assert pool.peak <= 1 << 30


@pytest.mark.parametrize("wrap", [np.asarray, amp.asarray, amp.Tensor, lambda x: amp.Tensor(x)[:]])
@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_batch_may_be_refilled_before_backward(wrap, level):
    layer, batch = amp.nn.Linear(2, 1), np.ones((3, 2), np.float32)
    with amp.auto_cast(level=level):
        loss = layer(wrap(batch)).sum()
    batch[:] = 7
    loss.backward()
    assert layer.weight.grad.tolist() == [[3, 3]]


@pytest.mark.parametrize("cause", ["draws", "refilled"])
def test_a_recomputation_that_gives_other_values_is_refused(cause):
    layer, batch, random = amp.nn.Linear(2, 1), np.ones((3, 2), np.float32), np.random.default_rng(0)
    loss = amp.recompute(lambda x: layer(x + (cause == "draws") * random.random(2, np.float32)), batch).sum()
    batch += cause == "refilled"
    with pytest.raises(RuntimeError, match="gave other values"):
        loss.backward()
