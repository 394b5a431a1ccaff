import numpy as np
import planted
import pytest
from planted import WIDTH, build, kit

import amp
from amp import debugging
from amp.debugging import DebugMode, TensorCheckerConfig


@pytest.fixture(autouse=True)
def switched_off():
    yield
    debugging.disable_tensor_checker()


def step(subject, scale=1.0, **settings):
    model, loss_fn, batches = subject
    with amp.auto_cast(**{"device": "gpu", **settings}):
        loss = loss_fn(model, batches[0])
    (loss * scale).backward()


def test_statistics_count_calls_and_flops(frontend, capsys):
    with debugging.collect_operator_stats() as statistics:
        step(build(frontend, {}, depth=2), custom_black_list={"linear@head"})
    product = 2 * 32 * WIDTH * WIDTH
    assert statistics.calls["linear", "blocks.1.fc", "fp16", "forward"] == 1
    assert statistics.flops["linear", "head", "fp32", "backward"] == 2 * product
    assert statistics.low_precision_share == 5 / 8  # the first layer's input needs no gradient
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["linear", "2", "0", "1", "0", f"{8 * product:,}"] in rows
    assert "blocks.0.fc" in statistics.table("module")


def test_collection_ends_when_it_is_disabled_or_fails(frontend):
    subject = build(frontend, {}, depth=1)
    debugging.enable_operator_stats_collection()
    step(subject)
    statistics = debugging.disable_operator_stats_collection()
    with pytest.raises(KeyError), debugging.collect_operator_stats() as failed:
        raise KeyError
    counted = statistics.calls.total()
    step(subject)
    assert statistics.calls.total() == counted > 0 and not failed.calls
    assert debugging.disable_operator_stats_collection() is None


def test_check_numerics(frontend, capsys):
    tensor = kit(frontend).tensor
    counts, values = debugging.check_numerics(tensor(np.float16([0, 1, 5])), "add", "x")
    assert (counts.tolist(), values.tolist()) == ([0, 0, 1], [5, 0, 2])
    bad = tensor(np.float32([np.nan, np.inf, -np.inf]))
    with pytest.raises(RuntimeError, match=r"add x: .* 1 NaN, 2 inf"):
        debugging.check_numerics(bad, "add", "x")
    assert debugging.check_numerics(bad, "add", "x", DebugMode.CHECK_NAN_INF)[0].tolist() == [1, 2, 0]
    debugging.check_numerics(tensor(np.float32([7e4])), "mul", "y", DebugMode.CHECK_ALL_FOR_OVERFLOW)
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["add x", "mul y"]


def test_check_layer_numerics(frontend):
    k = kit(frontend)

    class Logarithm(k.nn.Module):
        @debugging.check_layer_numerics
        def forward(self, x):
            return k.ops.log(x)

    assert Logarithm()(k.tensor(np.float32([1]))).item() == 0
    with pytest.raises(RuntimeError, match="Logarithm output 0"):
        Logarithm()(k.tensor(np.float32([0])))


@pytest.mark.filterwarnings("ignore:.*overflowed in the forward")
@pytest.mark.parametrize("device", ["gpu", "npu-910"])
@pytest.mark.parametrize(
    ("fault", "scale", "message"),
    [
        (planted.forward_overflow, 1, r"linear in blocks\.2\.fc, forward"),
        (planted.steep, 65536, "mul in blocks.2, backward"),
    ],
)
def test_the_checker_raises_at_the_first_bad_op(frontend, device, fault, scale, message):
    subject = build(frontend, {2: fault})
    debugging.enable_tensor_checker(TensorCheckerConfig(True))
    with pytest.raises(RuntimeError, match=message + r".*\n  at .*planted\.py:\d+"):
        step(subject, scale, device=device)


def test_the_checker_says_how_to_pass_over_an_infinity_that_is_meant(frontend):
    def masked(k, seed):
        def forward(m, x):
            return x + k.F.softmax(m.fc(x) + 2 * k.ops.log(k.tensor(np.tri(32, WIDTH, dtype=np.float32))), -1)

        return planted.module(k, forward, fc=planted.linear(k, seed))

    subject = build(frontend, {1: masked, 3: planted.forward_overflow})
    debugging.enable_tensor_checker(TensorCheckerConfig(True))
    with pytest.raises(RuntimeError, match=r"add 'log@blocks\.1' to skipped_op_list"):
        step(subject)
    debugging.enable_tensor_checker(TensorCheckerConfig(True, skipped_op_list=["log@blocks.1"]))
    with pytest.raises(RuntimeError, match=r"^linear in blocks\.3\.fc"):
        step(subject)


def test_the_checker_keeps_to_its_ops_and_steps(frontend, tmp_path):
    subject = build(frontend, {2: planted.forward_overflow})
    config = TensorCheckerConfig(
        True, DebugMode.CHECK_NAN_INF, tmp_path, ["linear@blocks.2"], debug_step=[2, 4]
    )
    for _ in range(5):
        debugging.enable_tensor_checker(config)
        step(subject)
        debugging.disable_tensor_checker()
    log = (tmp_path / "tensor_checker.log").read_text()
    assert log.count("linear in blocks.2.fc, forward") == 2 and "blocks.3" not in log
    with pytest.raises(ValueError, match="did you mean 'gelu'"):
        TensorCheckerConfig(True, skipped_op_list=["geluu"])
