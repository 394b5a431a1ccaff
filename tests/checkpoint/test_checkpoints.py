"""`amp.save` and `amp.load`."""

import copy
import pickle
import signal

import numpy as np
import pytest
from helpers import (
    BF16,
    DATA,
    FP16,
    assert_same_bits,
    floats,
    linear_of,
    randn,
    run_python,
    small_model,
    train_step,
)
from safetensors import safe_open
from safetensors.numpy import save_file

import amp
from amp.frontends.numpy import random
from amp.support.nests import map_leaves


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def new_run(seed, level="O1", dtype="float16", model=None, **decoration):
    amp.manual_seed(seed)
    model = model or small_model(dropout=0.2)
    optimizer = amp.optim.AdamW(model.parameters(), lr=1e-2)
    amp.decorate(model, optimizer, level, dtype, **decoration)
    scaler = amp.GradScaler(init_scale=2.0**19, growth_interval=3)
    return {"model": model, "optimizer": optimizer, "scaler": scaler}


def train(run, steps, **casting):
    return [train_step(*run.values(), step, **casting) for step in steps]


def bits(run):
    def frozen(leaf):
        leaf = leaf.double().numpy() if hasattr(leaf, "double") else leaf
        return (leaf.dtype, leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(frozen, {name: part.state_dict() for name, part in run.items()})


def torch_run(seed, level="O1", dtype="float16", algorithm="AdamW", width=32):
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 4))
    optimizer = getattr(torch.optim, algorithm)(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6])
    amp.decorate(model, optimizer, level, dtype)
    scaler = amp.GradScaler(init_scale=2.0**18, growth_interval=3)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def torch_train(run, steps, **casting):
    import torch

    for _ in range(steps):
        x = torch.randn(16, 8)
        with amp.auto_cast(**casting):
            loss = torch.nn.functional.cross_entropy(run["model"](x), x[:, :4].argmax(1))
        run["scaler"].scale(loss).backward()
        run["scaler"].minimize(run["optimizer"])
        run["optimizer"].zero_grad()
        if not run["scaler"].skipped:
            run["scheduler"].step()


@pytest.mark.parametrize(("level", "dtype"), [("O1", "float16"), ("O2", "float16"), ("O2", "bfloat16")])
def test_a_resumed_pytorch_run_is_bit_identical(path, level, dtype):
    run = torch_run(0, level, dtype)
    torch_train(run, 5, level=level, dtype=dtype)
    amp.save(run, path)
    torch_train(run, 6, level=level, dtype=dtype)
    resumed = torch_run(1, level, dtype)
    amp.load(path, into=resumed)
    torch_train(resumed, 6, level=level, dtype=dtype)
    assert bits(resumed) == bits(run)


@pytest.mark.parametrize(
    ("other", "parts", "cause"),
    [
        ({"width": 16}, ["scaler", "model"], r"model.*0.weight has shape \(32, 8\)"),
        ({"width": 16}, ["scaler", "optimizer"], r"optimizer.*exp_avg of parameter 0 has shape"),
        ({"algorithm": "SGD"}, ["model", "optimizer"], "not that of SGD"),
    ],
)
def test_what_pytorch_would_load_in_part_or_wrongly_is_refused(path, other, parts, cause):
    run = torch_run(0)
    torch_train(run, 4)
    amp.save(run, path)
    target = torch_run(1, **other)
    before = bits(target)
    with pytest.raises(ValueError, match=cause):
        amp.load(path, into={name: target[name] for name in parts})
    assert bits(target) == before


def test_weights_move_between_the_front_ends(path):
    torch = pytest.importorskip("torch")
    ours, theirs = amp.nn.Linear(3, 2).to("bfloat16"), torch.nn.Linear(3, 2)
    amp.save(ours, path)
    amp.load(path, into=theirs)
    assert theirs.weight.tolist() == ours.weight.tolist()
    amp.save(theirs := torch.nn.Linear(3, 2).bfloat16(), path)
    amp.load(path, into=ours)
    assert theirs.weight.tolist() == ours.weight.tolist()


def test_a_checkpoint_of_format_1_opens_whole():
    run = new_run(0, "O2", "bfloat16", model=linear_of(0))
    saved = amp.load(DATA / "format-1" / "checkpoint.safetensors", into=run)
    assert saved["notes"] == {"step": 1, 2: (None, True, "é"), "best": [np.inf, 0.1]}
    # One AdamW step from 1.001 with gradient 0.5, a rate of 0.125 and no decay.
    state = run["optimizer"].state_dict()
    expected = {"step": 1, "exp_avg": 0.05, "exp_avg_sq": 0.00025}
    assert {name: np.asarray(value).item() for name, value in state["state"][0].items()} == pytest.approx(
        expected
    )
    assert (state["param_groups"][0]["lr"], state["param_groups"][0]["weight_decay"]) == (0.125, 0)
    assert_same_bits(saved["model"]["weight"], floats([0.875], dtype=BF16))
    assert run["model"].weight.item() == pytest.approx(0.876)
    assert run["scaler"].state_dict().items() >= {"scale": 512, "incr_count": 1, "growth_interval": 9}.items()
    assert random.get_state() == {"seed": 7, "drawn": 3}


def test_any_nest_comes_back_as_it_was(path):
    arrays = {
        "bf16": np.arange(2**16, dtype=np.uint16).view(BF16),
        "strided": randn(4, 6, dtype=FP16).T[::2],
        "a.b": np.array(3.0),
        "empty": np.zeros((0, 2), np.int32),
        "__metadata__": np.array([True, False]),
    }
    plain = {1: (None, True, "é\n", -np.inf), (2, 3): [2**100, 0.1, {}], "array": "text"}
    amp.save({**arrays, "a": {"b": floats(1)}, "plain": plain}, path)
    loaded = amp.load(path)
    for name, array in arrays.items():
        assert_same_bits(loaded[name], array)
    assert (loaded["plain"], loaded["a"]["b"].tolist()) == (plain, [1])


def test_the_files_are_plain_safetensors_both_ways(path, tmp_path):
    amp.save({"model": linear_of(2)}, path)
    with safe_open(path, "numpy") as file:
        assert file.get_tensor("model.weight").item() == 2
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    save_file({"weight": floats([3])}, path)
    amp.load(path, into=(layer := linear_of(0)))
    assert layer.weight.item() == 3


class Fussy:
    def state_dict(self):
        return {"mood": "calm"}

    def load_state_dict(self, state):
        if state != self.state_dict():
            raise KeyError("mood")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state["model"].pop("4.bias"), r"model.*lacks \['4.bias'\]"),
        (lambda state: state["model"].update({"4.bias": floats(1)}), r"4.bias has shape \(1,\)"),
        (lambda state: state["model"].update({"4.bias": "text"}), "4.bias has shape None"),
        (lambda state: state["optimizer"]["param_groups"][0].update(lr=-1.0), "optimizer.*lr must be"),
        (lambda state: state["optimizer"]["param_groups"][0]["params"].pop(), "5 parameters"),
        (lambda state: state.update(optimizer=state["scaler"]), "not that of an optimizer"),
        (lambda state: state["scaler"].update(scale=np.nan), "scaler.*positive and finite"),
        (lambda state: state.pop("scaler"), "holds no 'scaler'"),
        (lambda state: state.update(last={}), "last"),
        (lambda state: state.update({"amp.random_state": {"numpy": {}}}), "random generators"),
    ],
)
def test_a_load_that_does_not_fit_changes_nothing(path, spoil, cause):
    source, target = (new_run(seed, "O2") for seed in (0, 1))
    train(source, range(6), level="O2")
    source["last"] = target["last"] = Fussy()
    state = {name: part.state_dict() for name, part in source.items()}
    spoil(state)
    amp.save(state, path)
    before = copy.deepcopy((bits(target), random.get_state()))
    with pytest.raises(ValueError, match=f"run.safetensors does not fit.*{cause}"):
        amp.load(path, into=target)
    assert (bits(target), random.get_state()) == before


def test_misuse_is_explained(path):
    run = new_run(0)
    amp.save(run, path)
    with pytest.raises(ValueError, match=r"into=\{'model'"):
        amp.load(path, into=run["model"])
    with pytest.raises(TypeError, match="holds nothing"):
        amp.load(path, into="cpu")
    with pytest.raises(TypeError, match="expected a path"):
        amp.save(path, run)
    with pytest.raises(TypeError, match=r"cannot save notes\.0, a set"):
        amp.save({"notes": [{1}]}, path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        amp.load(path.with_name("absent"))
    assert set(amp.load(path)) == set(run)
    assert list(path.parent.iterdir()) == [path]


def test_a_file_cut_at_any_length_gets_a_clear_error(path):
    amp.save({"w": floats(1, 2, 3), "step": 5}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"run\.safetensors is truncated"):
            amp.load(path)


def test_damage_to_any_byte_is_noticed(path):
    amp.save({"w": floats([1, 2, 3]), "step": 5}, path)
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flipped, whole.replace(b"F32", b"I32"), whole.replace(b"[1,3]", b"[3,1]")]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            amp.load(path)


def test_a_pickle_or_a_newer_format_is_refused(path):
    path.write_bytes(pickle.dumps({"w": floats(1)}))
    with pytest.raises(ValueError, match="Pickled files are never read"):
        amp.load(path)
    save_file({}, path, {"amp.format_version": "3"})
    with pytest.raises(ValueError, match="version 3, newer"):
        amp.load(path)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file size")
def test_a_full_disk_or_a_kill_in_mid_write_leaves_the_old_checkpoint(path):
    """The kernel stops the writer at its 100,000th byte: first with an error, then with a fatal signal."""
    amp.save({"w": floats(1, 2)}, path)
    old = path.read_bytes()
    code = f"""
import os, resource, signal, numpy, safetensors.numpy, amp
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    amp.save(numpy.ones(10**6), {str(path)!r})
except OSError as error:
    print(os.listdir({str(path.parent)!r}), error, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
amp.save(numpy.ones(10**6), {str(path)!r})
"""
    result = run_python(code, check=False)
    assert result.stdout.startswith("['run.safetensors'] cannot write")
    assert (result.returncode, path.read_bytes()) == (-signal.SIGXFSZ, old)
    amp.save({"w": floats(3)}, path)
    assert amp.load(path)["w"].tolist() == [3]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz"])
def test_fp8_tensors_load_from_another_program_s_file_and_from_our_own(path, dtype):
    import safetensors.torch
    import torch

    model = torch.nn.Linear(2, 2)
    model.register_buffer("packed", torch.tensor([[0.5, 2.0], [4.0, 128.0]]).to(getattr(torch, dtype)))
    for save in (safetensors.torch.save_file, amp.save):
        save(model.state_dict(), path)
        fresh = torch.nn.Linear(2, 2)
        fresh.register_buffer("packed", torch.ones(2, 2).to(model.packed.dtype))
        loaded = amp.load(path, into=fresh)
        assert str(loaded["packed"].dtype).removeprefix("torch.") == dtype
        assert fresh.packed.float().tolist() == [[0.5, 2.0], [4.0, 128.0]]
        assert torch.equal(fresh.weight, model.weight)


@pytest.mark.parametrize("frontend", ["numpy", "torch"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_fp8_weights_load_into_a_model_of_wider_ones(path, frontend, level):
    import safetensors.torch
    import torch

    values = [[0.5, -2.0], [448.0, 0.125]]
    for save in (safetensors.torch.save_file, amp.save):
        save({"weight": torch.tensor(values).to(torch.float8_e4m3fn)}, path)
        layers = torch.nn if frontend == "torch" else amp.nn
        model = amp.decorate(layers.Linear(2, 2, bias=False), level=level)
        amp.load(path, into=model)
        assert model.weight.tolist() == values


@pytest.mark.parametrize("frontend", ["numpy", "torch"])
@pytest.mark.parametrize("kept", ["0.weight", "1.weight"])
def test_a_tied_weight_that_is_stored_under_one_name_loads(path, frontend, kept):
    layers = pytest.importorskip("torch").nn if frontend == "torch" else amp.nn
    model = layers.Sequential(layers.Embedding(5, 4), layers.Linear(4, 5, bias=False))
    save_file({kept: randn(5, 4)}, path)
    with pytest.raises(ValueError, match="the file lacks"):
        amp.load(path, into=model)
    model[1].weight = model[0].weight
    saved = amp.load(path, into=model)
    assert model[0].weight.tolist() == model[1].weight.tolist() == saved[kept].tolist()


def test_arrays_and_plain_values_are_restored_too(tmp_path):
    torch = pytest.importorskip("torch")

    def run(value):
        arrays = {"w": amp.asarray(np.full((2, 2), value)), "more": (np.full(1, value), amp.tensor([value]))}
        return {
            "params": arrays,
            "tensor": torch.full((1,), value),
            "scaler": amp.GradScaler(),
            "step": value,
        }

    amp.save(run(1.0), tmp_path / "run")
    fresh = run(2.0)
    weight, (plain, tensor), theirs = fresh["params"]["w"], fresh["params"]["more"], fresh["tensor"]
    with pytest.raises(ValueError, match=r"params\.w has shape"):
        amp.load(tmp_path / "run", into={"tensor": theirs, "params": {"w": weight[0]}})
    assert theirs.item() == 2
    amp.load(tmp_path / "run", into=fresh)
    assert [weight.mean(), plain.item(), tensor.item(), theirs.item(), fresh["step"]] == [1] * 5


def test_a_masked_array_is_refused(tmp_path):
    with pytest.raises(TypeError, match="mask of w"):
        amp.save({"w": np.ma.masked_less([0.0, 1.0], 1)}, tmp_path / "run")
