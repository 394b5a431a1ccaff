"""`diagnose`, `tune` and `watch` on an accelerator give the CPU's verdicts, and leave the values there."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import GPT
from workloads import CONTEXT, VOCABULARY

import amp
from amp.frontends.events import observe
from amp.frontends.torch import accelerator as hardware


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def batch_on(device, *shape):
    return torch.randn(*shape).to(device), torch.randint(8, shape[:-1]).to(device)


def mlp(*middle):
    return nn.Sequential(nn.Linear(32, 128), *middle, nn.GELU(), nn.Linear(128, 8))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(128, 128, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Checkpointed(nn.Module):
    def __init__(self, part, reentrant):
        super().__init__()
        self.part, self.reentrant = part, reentrant

    def forward(self, x):
        return checkpoint(self.part, x, use_reentrant=self.reentrant)


class Strided(nn.Module):
    def forward(self, x):
        return F.pad(F.dropout(x[..., 1:], 0.3), (1, 0))


def encoder_layer():
    return nn.TransformerEncoderLayer(128, 4, 128, dropout=0.3, activation="gelu", batch_first=True)


RANDOM_PARTS = {
    "dropout": lambda: nn.Dropout(0.3),
    "in place": lambda: nn.Dropout(0.3, inplace=True),
    "of a view": Strided,
    "attention": encoder_layer,
    "lstm": Recurrent,
    "reentrant checkpoint": lambda: Checkpointed(encoder_layer(), True),
    "checkpoint": lambda: Checkpointed(encoder_layer(), False),
}


def test_the_accelerator_draws_other_masks_in_16_bits(accelerator):
    def mask(dtype):
        torch.manual_seed(0)
        return F.dropout(torch.ones(64, 128, dtype=dtype, device=accelerator)) > 0

    assert torch.equal(mask(torch.half), mask(torch.bfloat16))
    assert (mask(torch.half) != mask(torch.float)).float().mean() > 0.25


@pytest.mark.parametrize("part", RANDOM_PARTS)
def test_a_healthy_model_with_dropout_is_healthy(accelerator, part):
    model, batches = mlp(RANDOM_PARTS[part]()).to(accelerator), [batch_on(accelerator, 8, 16, 32)]
    report = amp.diagnose(model, classify, batches)
    assert report.ok and report.error < 0.01, report


def test_tune_adds_nothing_for_dropout_and_training_draws_as_before(accelerator):
    model, batches = mlp(nn.Dropout(0.3)).to(accelerator), [batch_on(accelerator, 64, 32)]

    def loss():
        torch.manual_seed(1)
        with amp.auto_cast():
            return classify(model, batches[0]).item()

    before = loss()
    tuning = amp.tune(model, classify, batches)
    assert tuning.ok and not tuning.policy.custom_black_list
    torch.manual_seed(1)
    with torch.autocast(accelerator.type, torch.half):
        assert (
            loss()
            == before
            == pytest.approx((torch.manual_seed(1), classify(model, batches[0]).item())[1], rel=1e-3)
        )


def test_backward_runs_on_a_device_thread(accelerator):
    x, threads = torch.ones(1, device=accelerator, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 2).sum().backward()
    assert threads != [threading.get_ident()] and len(threads) == 1


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_every_backward_event_arrives_through_a_checkpoint(accelerator, reentrant, level):
    def backward_events(device):
        inner = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Tanh())
        model, events = mlp(Checkpointed(inner, reentrant)).to(device), []
        with observe(events.append):
            with amp.auto_cast(level=level):
                loss = classify(model, batch_on(device, 4, 32))
            loss.backward()
        return [(each.op, each.module) for each in events if each.phase == "backward"]

    assert backward_events(accelerator) == backward_events("cpu")
    assert ("layer_norm", "1.part.1") in backward_events(accelerator)


@pytest.mark.filterwarnings("ignore:.*is emulated on")
def test_a_replay_leaves_the_amax_history_alone(accelerator):
    from amp.primitives.histories import find_history

    model = mlp(Checkpointed(nn.Linear(128, 128), True))[:2].to(accelerator)
    policy = amp.Policy("gpu-hopper", "bfloat16", recipe="fp8-delayed")
    amp.diagnose(model, classify, [batch_on(accelerator, 32, 32)], policy=policy)
    assert [find_history(each) for each in model.parameters()] == [None] * 4


def overflowing():
    model = mlp(nn.Linear(128, 128), nn.LayerNorm(128))
    with torch.no_grad():
        model[1].weight *= 3e5
    return model


def underflowing():
    class Tiny(nn.Module):
        def forward(self, x):
            return x * 1e-7 * 1e7

    return mlp(Tiny())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("has_room", [True, False], ids=["room to spare", "short of memory"])
@pytest.mark.parametrize("build", [mlp, overflowing, underflowing])
def test_the_verdict_and_the_cure_are_the_cpus(accelerator, build, has_room, inference, monkeypatch):
    monkeypatch.setattr(hardware, "has_room", lambda device: has_room)
    model, batch = build(), batch_on("cpu", 64, 32)
    function = (lambda model, batch: model(batch[0])) if inference else classify

    def tuned(device):
        moved = copy.deepcopy(model).to(device), function, [[each.to(device) for each in batch]]
        return amp.tune(*moved, policy=amp.Policy("pytorch"), inference=inference)

    ours, theirs = tuned(accelerator), tuned("cpu")
    assert ours.ok and ours.policy == theirs.policy and ours.before.ok == (build is mlp)
    assert ours.before.verdict.split(":")[0] == theirs.before.verdict.split(":")[0]
    assert [(x.op, x.module) for x in ours.before.findings] == [
        (x.op, x.module) for x in theirs.before.findings
    ]
    assert ours.after.error == pytest.approx(theirs.after.error, rel=0.5, abs=1e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_training_a_copy_gives_the_cpus_verdict_and_leaves_the_model(accelerator, stored):
    model, batch = mlp().to(stored), batch_on("cpu", 64, 32)

    def report(device):
        moved = copy.deepcopy(model).to(device)
        policy = amp.Policy("pytorch", "bfloat16")
        found = amp.diagnose(moved, classify, [[x.to(device) for x in batch]], policy=policy, steps=4)
        assert all(map(torch.equal, moved.cpu().parameters(), model.parameters()))
        return found

    ours, theirs = report(accelerator), report("cpu")
    assert ours.ok == theirs.ok and ours.lost_updates == pytest.approx(theirs.lost_updates, abs=0.05)


@pytest.mark.filterwarnings("ignore:amp.watch")
def test_a_watcher_cures_an_overflow_in_a_model_with_dropout(accelerator):
    model = overflowing().insert(2, nn.Dropout(0.3)).to(accelerator)
    watcher = amp.watch(model, classify, cure=True)
    assert (
        watcher(batch_on(accelerator, 64, 32)).isfinite() and "linear@1" in watcher.policy.custom_black_list
    )


@pytest.mark.mock
@pytest.mark.parametrize("options", [{}, {"inference": True}, {"steps": 1}], ids=str)
def test_diagnose_copies_under_1_mb_for_40_mb_of_activations(accelerator, options):
    from mock_accelerator import counting

    model = GPT(blocks=1).to(accelerator)
    tokens = torch.randint(VOCABULARY, (2048 // CONTEXT, CONTEXT)).to(accelerator)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = classify(model, (tokens, tokens))
    assert loss.isfinite() and sum(saved.values()) - sum(each.nbytes for each in model.parameters()) > 40e6
    function = (lambda model, batch: {"logits": model(batch[0])}) if "inference" in options else classify
    with counting() as counts:
        assert amp.diagnose(model, function, [(tokens, tokens)], **options).ok
    assert counts.bytes_to_host < 1e6


@pytest.mark.mock
def test_tune_and_the_tensor_checker_copy_only_summaries(accelerator):
    from mock_accelerator import counting

    model, batch = overflowing().to(accelerator), batch_on(accelerator, 8192, 32)
    model.append(nn.Linear(8, 1024)).append(nn.Linear(1024, 256)).to(accelerator)
    with counting() as counts:
        assert amp.tune(model, classify, [batch]).ok
        amp.debugging.enable_tensor_checker(amp.debugging.TensorCheckerConfig(True))
        try:
            with pytest.raises(RuntimeError, match="linear in 1"), amp.auto_cast():
                model(batch[0])
        finally:
            amp.debugging.disable_tensor_checker()
    assert counts.bytes_to_host < 1e6 < 8192 * 128 * 2


SETTINGS = {
    "defaults": lambda: None,
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


def precisions():
    backends = torch.backends
    owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [each.fp32_precision for each in owners]


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_reference_runs_without_tf32_and_the_settings_come_back(accelerator, setting):
    seen = {True: set(), False: set()}

    def loss_fn(model, batch):
        seen[amp.is_autocast_enabled()].add(tuple(precisions()))
        return classify(model, batch)

    SETTINGS[setting]()
    try:
        before = precisions()
        assert amp.diagnose(mlp().to(accelerator), loss_fn, [batch_on(accelerator, 64, 32)]).ok
        assert precisions() == before and seen[True] == {tuple(before)} and "tf32" in before
        assert {each for found in seen[False] for each in found} <= {"ieee", "none"} and seen[False]
        if setting in ("allow_tf32", "medium"):
            assert torch.get_float32_matmul_precision() == {"medium": "medium"}.get(setting, "high")
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("device", "left_out"), [("npu-910", "saturation or float16"), ("xpu2", "int16")])
def test_another_devices_profile_is_said_to_give_only_its_lists(accelerator, device, left_out):
    model, batch = mlp().to(accelerator), batch_on(accelerator, 64, 32)
    said = f"only the lists of {device} apply, and not its {left_out} products"
    with pytest.warns(UserWarning, match=said), amp.auto_cast(device=device):
        model(batch[0])
    for tool in (amp.diagnose, amp.tune):
        assert said in " ".join(str(tool(model, classify, [batch], policy=amp.Policy(device))).split())


@pytest.mark.mock
def test_diagnose_and_watch_read_the_register_of_a_chip_that_saturates(accelerator):
    from mock_accelerator import Chip, imitating

    policy = amp.Policy("npu-910")
    with imitating(Chip(saturates=True)):
        model, batch = (
            mlp(nn.Linear(128, 128), nn.LayerNorm(128)).to(accelerator),
            batch_on(accelerator, 64, 32),
        )
        assert amp.diagnose(model, classify, [batch], policy=policy).ok
        with torch.no_grad():
            model[1].weight *= 3e5
        culprit = amp.diagnose(model, classify, [batch], policy=policy).culprit
        assert (culprit.kind, culprit.op, culprit.module) == ("overflow", "linear", "1")
        watcher = amp.watch(model, classify, policy=policy, cure=True)
        with pytest.warns(RuntimeWarning, match="amp.watch"):
            watcher(batch)
        assert "linear@1" in watcher.policy.custom_black_list
