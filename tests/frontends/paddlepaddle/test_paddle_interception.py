"""What amp sees of Paddle, what it reports as escaping, and what it hands to an accelerator's tracer."""

import collections

import pytest
from adapters import ADAPTERS
from helpers import FP16, FP32, randn

import amp
from amp.policy.vocabulary import lookup

paddle = pytest.importorskip("paddle")
nn, F, core = paddle.nn, paddle.nn.functional, paddle.base.core
end = ADAPTERS["paddle"]()
pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always")

MODELS = {
    "ResNet": (lambda: paddle.vision.models.resnet18(num_classes=4), (2, 3, 32, 32)),
    "ShuffleNet": (lambda: paddle.vision.models.shufflenet_v2_x0_25(num_classes=4), (2, 3, 32, 32)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), (2, 5, 8)),
    "LSTM": (lambda: nn.LSTM(8, 4), (2, 5, 8)),
    "cells": (lambda: nn.RNN(nn.GRUCell(8, 4)), (2, 5, 8)),
}
# Kernels that read no floats, and those that Paddle runs to lay an operand out.
NO_OPS = {
    "full",
    "fill_constant",
    "full_like",
    "full_batch_size_like",
    "full_int_array",
    "shape64",
    "contiguous",
}
KINDS = {
    "scale": {"scale", "mul", "add", "sub"},
    "pool2d": set(lookup("pool2d")),
    "split_with_num": {"split"},
    "slice": {"slice", "index"},
}


@pytest.mark.parametrize("name", MODELS)
def test_no_kernel_that_paddle_counts_escapes(name):
    build, shape = MODELS[name]
    model, x, events = build(), end.tensor(randn(*shape)), []
    core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        model(x)
        counted = {
            op: sum(map(int, calls.split(","))) for op, calls in core.get_low_precision_op_list().items()
        }
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    with amp.observe(events.append), amp.auto_cast(False):
        model(x)
    seen = collections.Counter(each.op for each in events)
    seen.update(
        matmul=seen["linear"], add=sum(each.op == "linear" and len(each.inputs) == 3 for each in events)
    )
    assert len(counted) > 1
    for op in counted.keys() - NO_OPS:
        ops = KINDS.get(op) or lookup(op) or [op]
        assert sum(seen[each] for each in ops) >= counted[op], op


def test_to_static_is_reported_and_still_works_afterwards():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x) * 2

    model = paddle.jit.to_static(Model(end.linear_of(3)), full_graph=True)
    with pytest.warns(UserWarning, match="static graph, such as paddle.jit.to_static"), amp.auto_cast():
        assert model(end.floats([1])).item() == 6
    assert model(end.floats([2])).item() == 12


def test_a_models_own_region_switches_amp_off_and_on():
    with amp.auto_cast(dtype="float16"):
        with paddle.amp.auto_cast(False):
            assert end.product_dtype() == FP32
            with paddle.amp.auto_cast():
                assert end.product_dtype() == FP16
        assert end.product_dtype() == FP16


def test_a_trainer_that_switches_amp_off_is_reported():
    trainer = paddle.Model(layer := end.linear_of(1))
    trainer.prepare(paddle.optimizer.SGD(parameters=layer.parameters()), nn.MSELoss())
    with pytest.warns(UserWarning, match="amp_configs"), amp.auto_cast():
        trainer.train_batch([end.floats([1])], [end.floats([2])])


def test_layers_and_regions_are_paddles_own_again_after_a_block():
    before = nn.Layer.__call__, paddle.amp.amp_guard
    with pytest.raises(KeyError), amp.auto_cast():
        raise KeyError
    assert (nn.Layer.__call__, paddle.amp.amp_guard) == before
    assert end.product_dtype() == FP32


def distributed(tensor):
    """Paddle's tracer leaves a CPU's tensors alone, but casts a distributed one as it would a device's."""
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    return paddle.distributed.shard_tensor(tensor, mesh, [paddle.distributed.Replicate()])


class Probe(nn.Layer):
    """Runs ops that a CPU has in both dtypes, and returns the dtypes of their results."""

    def forward(self):
        wide, narrow = distributed(end.floats(1)), distributed(end.floats(1, dtype=FP16))
        results = paddle.stack([wide]), paddle.sum(narrow), paddle.concat([narrow])
        return "".join("16" if each.dtype == paddle.float16 else "32" for each in results)


class Probes(nn.LayerList):
    def forward(self):
        return [each() for each in self]


@pytest.fixture
def on_kunlun(monkeypatch):
    monkeypatch.setattr("amp.frontends.paddle.tracer.location", lambda: "kunlun:0")


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("on_kunlun")
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, ["323216"] * 2),
        ({"level": "O2"}, ["321616"] * 2),
        ({"level": "O2", "use_promote": False}, ["161616"] * 2),
        ({"level": "OD"}, ["323232"] * 2),
        ({"enable": False}, ["321616"] * 2),
        ({"custom_white_list": ["stack"], "custom_black_list": ["concat"]}, ["163232"] * 2),
        ({"custom_white_list": ["stack@0"], "custom_black_list": ["concat@1"]}, ["163216", "323232"]),
        ({"custom_white_list": ["stack"], "custom_black_list": ["*@1"]}, ["163216", "323232"]),
    ],
    ids=str,
)
def test_on_an_accelerator_the_tracer_casts_by_each_layers_lists(policy, expected):
    probes = Probes([Probe(), Probe()])
    with amp.auto_cast(**policy):
        assert probes() == expected
        with paddle.amp.auto_cast(False):
            assert probes() == ["321616"] * 2
    assert probes() == ["321616"] * 2


@pytest.mark.usefixtures("on_kunlun")
def test_on_an_accelerator_apply_and_masters_work_and_events_tell_what_paddle_chose():
    assert amp.apply(Probes([Probe()]), amp.Policy(custom_white_list=["stack@0"]))() == ["163216"]
    layer, events = nn.Layer(), []
    layer.weight = distributed(nn.Parameter(end.floats(1.0002)))
    amp.decorate(layer, level="O2")
    with amp.observe(events.append), amp.auto_cast(level="O2"):
        result = paddle.stack([layer.weight])
    result.backward()
    assert (result.dtype, result.item(), layer.weight.grad.dtype) == (paddle.float16, 1, paddle.float32)
    assert (events[0].op, events[0].decision.dtype) == ("stack", FP16)


@pytest.mark.usefixtures("on_kunlun")
def test_an_entry_that_paddles_lists_cannot_name_is_refused():
    with pytest.raises(ValueError, match="no name for cdist"), amp.auto_cast(custom_black_list=["cdist"]):
        pass
    assert paddle.base.framework._dygraph_tracer()._amp_level == core.AmpLevel.O0


def test_a_distributed_tensor_on_a_cpu_is_reported():
    with pytest.warns(UserWarning, match="only plain tensors"), amp.auto_cast():
        distributed(end.floats([1])) @ distributed(end.floats([1]))
