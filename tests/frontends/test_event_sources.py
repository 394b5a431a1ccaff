"""Events name the values that they read, also through what is no op."""

import numpy as np
import pytest
import torch

import amp


def observed(run):
    events = []
    with amp.observe(events.append), amp.auto_cast():
        run()
    return events


def make(kind):
    values = np.ones((4, 4), np.float32)
    return {"array": amp.asarray, "tensor": amp.tensor, "torch": torch.from_numpy}[kind](values)


def origin(events, event):
    """The first op that is no view behind the event's first operand."""
    by_call = {each.call: each for each in events}
    while event.sources[0] is not None:
        event = by_call[event.sources[0].call]
        if event.op in ("matmul", "add"):
            return event
    return None


@pytest.mark.parametrize(
    ("kind", "between"),
    [
        *((kind, step) for kind in ("array", "tensor", "torch") for step in ("x", "x.T", "x.mT", "x[1:]")),
        *((kind, "x.T.reshape(-1)") for kind in ("array", "tensor", "torch")),
        *((kind, step) for kind in ("tensor", "torch") for step in ("x.detach()", "x.float()", "x.data")),
        *(("array", step) for step in ("x.copy()", "x[[0, 2]]", "np.roll(x, 1)", "x.astype(np.float32)")),
    ],
)
def test_an_operand_is_traced_to_the_op_that_made_it_and_not_to_its_equal(kind, between):
    given = make(kind)

    def run():
        x, _equal = given @ given, given @ given
        return eval(between, {"np": np}, {"x": x}) * 2

    events = observed(run)
    assert events[0].sources == (None, None)
    assert origin(events, events[-1]) is events[0]


@pytest.mark.parametrize("kind", ["array", "tensor", "torch"])
def test_a_write_renames_only_what_it_overlaps(kind):
    given = make(kind)

    def run():
        x = given @ given
        x += 1
        return x * 2, given * 2

    events = observed(run)
    written, untouched = (each for each in events if each.op == "mul")
    assert origin(events, written).op == "add" and untouched.sources[0] is None


def test_a_part_of_a_result_is_not_whole():
    def run():
        x = torch.ones(4, 2) @ torch.ones(2, 3)
        return x.float() * 2, x.mT * 2

    product, cast, transposed = observed(run)
    assert (cast.sources[0], transposed.sources[0]) == ((product.call, 0, True), (product.call, 0, False))


@pytest.mark.parametrize(("dtype", "column"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_statistics_under_plain_torch_autocast_count_the_dtype_that_ran(dtype, column):
    layer = torch.nn.Linear(4, 4)
    with amp.debugging.collect_operator_stats(show=False) as statistics, torch.autocast("cpu", dtype):
        torch.nn.functional.mse_loss(layer(torch.ones(2, 4)), torch.ones(2, 4))
    assert set(statistics.calls) == {("linear", "", column, "forward"), ("mse_loss", None, "fp32", "forward")}
    assert statistics.low_precision_share == 1
