"""`amp.save` and `amp.load` on every front end, and between them."""

import numpy as np
import pytest
from adapters import ADAPTERS
from helpers import DATA
from master_runs import master, train

import amp
from amp.frontends.protocol import as_optimizer
from amp.support.nests import map_leaves


def new_run(end, seed, level, dtype, **decoration):
    end.manual_seed(seed)
    model = end.small_model(dropout=0.2)
    optimizer = end.optim.AdamW(model.parameters(), lr=1e-2)
    amp.decorate(model, optimizer, level, dtype, **decoration)
    scaler = amp.GradScaler(init_scale=2.0**19, growth_interval=3)
    return {"model": model, "optimizer": optimizer, "scaler": scaler}


def bits(end, run):
    def frozen(leaf):
        array = end.numpy(leaf) if hasattr(leaf, "shape") and not np.isscalar(leaf) else None
        return leaf if array is None else (array.dtype, array.shape, array.tobytes())

    return map_leaves(frozen, {name: (as_optimizer(part) or part).state_dict() for name, part in run.items()})


@pytest.mark.parametrize(
    ("level", "dtype", "decoration"),
    [
        ("O1", "float16", {}),
        ("O2", "float16", {}),
        ("O2", "bfloat16", {"master_grad": True}),
        ("O2", "float16", {"save_dtype": "float32"}),
        ("O2", "float16", {"master_weight": False}),
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical(end, level, dtype, decoration, tmp_path):
    def train(run, steps):
        return [end.train_step(*run.values(), step, level=level, dtype=dtype) for step in steps]

    run = new_run(end, 0, level, dtype, **decoration)
    train(run, range(7))
    amp.save({**run, "step": 7}, tmp_path / "run")
    losses = train(run, range(7, 16))

    resumed = new_run(end, 1, level, dtype, **decoration)
    step = amp.load(tmp_path / "run", into=resumed)["step"]
    assert train(resumed, range(step, 16)) == losses
    assert bits(end, resumed) == bits(end, run)
    assert run["scaler"].skipped_steps in (range(1, 8) if dtype == "float16" else [0])


@pytest.mark.parametrize("other", ADAPTERS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("layout", ["objects", "model alone", "state dicts"])
def test_a_checkpoint_carries_masters_into_any_model(end, other, level, layout, tmp_path):
    target = ADAPTERS[other]()
    layer = end.linear_of(1.0)
    optimizer = end.optim.Adam(layer.parameters())
    train(*amp.decorate(layer, optimizer, level="O2", dtype="bfloat16"), 1.0)
    saved = {
        "objects": {"model": layer, "optimizer": optimizer},
        "model alone": {"model": layer},
        "state dicts": {"model": layer.state_dict(), "optimizer": as_optimizer(optimizer).state_dict()},
    }[layout]
    amp.save(saved, tmp_path / "run")
    fresh = amp.decorate(target.linear_of(5.0), level=level, dtype="bfloat16")
    amp.load(tmp_path / "run", into={"model": fresh})
    assert master(fresh) == pytest.approx(0.999, abs=1e-6)
    run = {"model": fresh, "optimizer": target.optim.Adam(fresh.parameters())}
    if "optimizer" in saved and ("PyTorch's moments" in end.lacks) != ("PyTorch's moments" in target.lacks):
        with pytest.raises(ValueError, match=r"nothing was loaded.*not that of (Paddle's )?Adam"):
            amp.load(tmp_path / "run", into=run)
    elif "optimizer" in saved:
        amp.load(tmp_path / "run", into=run)
        train(*run.values(), -1.0)
        # The moments are -0.01 / 0.19 and 1 after bias correction.
        assert master(fresh) == pytest.approx(0.999 + 1e-3 / 19, abs=1e-6)


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint-torch"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_both_released_layouts_give_their_masters(name, end, level):
    layer = amp.decorate(end.linear_of(0.0), level=level, dtype="bfloat16")
    run = {"model": layer, "optimizer": end.optim.AdamW(layer.parameters())}
    if "PyTorch's moments" in end.lacks:
        del run["optimizer"]
    amp.load(DATA / "format-1" / f"{name}.safetensors", into=run)
    assert master(layer) == pytest.approx(0.876)  # one step of 0.125 from 1.001
    if "optimizer" in run:
        assert run["optimizer"].state[layer.weight]["exp_avg_sq"].item() == pytest.approx(0.00025)


def test_weights_that_round_alike_get_their_own_stored_masters(end, tmp_path):
    def build(*weights):
        return end.nn.Sequential(*(end.linear_of(each) for each in weights))

    optimizer = as_optimizer(end.optim.SGD(build(0, 0).parameters())).state_dict()
    optimizer["master_weights"] = {0: end.floats([0.9995]), 1: end.floats([1.001])}
    amp.save({"model": build(1, 1).to(end.bfloat16).state_dict(), "optimizer": optimizer}, tmp_path / "run")
    amp.load(tmp_path / "run", into={"model": (fresh := build(0, 0))})
    assert [layer.weight.item() for layer in fresh] == pytest.approx([0.9995, 1.001])


def test_save_dtype_rounds_a_model_but_not_a_run_that_is_to_resume(end, tmp_path):
    layer = amp.decorate(end.linear_of(1.0002), level="O2", save_dtype="float16")
    amp.save(layer, tmp_path / "model")
    amp.save({"model": layer, "optimizer": end.optim.SGD(layer.parameters())}, tmp_path / "run")
    assert end.dtype(amp.load(tmp_path / "model")["weight"]).itemsize == 2
    assert amp.load(tmp_path / "run")["model"]["weight"].item() == np.float32(1.0002)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_untied_checkpoint_is_refused_by_a_tied_model(end, level, tmp_path):
    untied, tied = (end.nn.Sequential(end.linear_of(1.0), end.linear_of(2.0)) for _ in range(2))
    tied[0].weight = tied[1].weight
    amp.decorate(tied, level=level)
    amp.save(untied, tmp_path / "run")
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are one tied weight"):
        amp.load(tmp_path / "run", into=tied)
    if level == "O2" or end.ops is amp:  # amp leaves the loading of another library's plain model alone
        with pytest.raises(ValueError, match="tied weight"):
            tied.load_state_dict(untied.state_dict())
    amp.save(tied, tmp_path / "run")
    amp.load(tmp_path / "run", into=tied)
    assert tied[0].weight.item() == 2
