"""transformers' Trainer, Accelerate and Lightning, each against a hand-written loop."""

import copy
import csv

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from accelerate.utils import AutocastKwargs, GradScalerKwargs
from torch import nn
from trainer_runs import (
    RUNS,
    SCALER,
    STOP,
    Task,
    arguments,
    cures_and_resumes,
    follows_the_loop_and_resumes,
    lightning_trainer,
    llama,
    masters,
    overflowing_llama,
    own_batches,
    rows,
)

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.lightning import Precision
from amp.integrations.transformers import PolicyMixin, Seq2SeqTrainer, Trainer

pytestmark = pytest.mark.filterwarnings("error:.*(amp saw|matched no op|scale\\()")

# A trainer that missed the scoped entry would not match to six digits.
ENTRY = {"linear@model.layers.1.mlp"}
POLICIES = {
    "O1": amp.Policy(custom_black_list=ENTRY),
    "O2": amp.Policy(level="O2", custom_black_list=ENTRY),
    "O2 bf16": amp.Policy(level="O2", dtype="bfloat16"),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("policy", POLICIES)
def test_a_trainer_follows_the_loop_step_for_step_and_resumes_exactly(name, policy, tmp_path):
    follows_the_loop_and_resumes(name, POLICIES[policy], tmp_path, recompute=policy == "O2")


def output_dtypes(model, *paths):
    seen = {path: set() for path in paths}
    for path in paths:
        model.get_submodule(path).register_forward_hook(lambda _, __, y, path=path: seen[path].add(y.dtype))
    return seen


MLPS = ("model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj")
BY_THE_ENTRY = dict(zip(MLPS, [{torch.float16}, {torch.float32}], strict=True))


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["down_proj", "q_proj"]))


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_entries_match_after_peft_has_wrapped_the_model(prefix):
    model = llama()
    seen, wrapped = output_dtypes(model, *MLPS), with_lora(model)
    with amp.auto_cast(custom_black_list={f"linear@{prefix}{MLPS[1]}"}):
        wrapped(**rows()[0] | {"input_ids": torch.ones(1, 8).long()})
    assert seen == BY_THE_ENTRY


def test_entries_match_inside_a_module_that_peft_trains_whole():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["mlp"])
    wrapped = peft.get_peft_model(llama(), config)
    copies = [path.replace("mlp", "mlp.modules_to_save.default") for path in MLPS]
    seen = output_dtypes(wrapped.get_base_model(), *copies)
    with amp.auto_cast(custom_black_list={f"linear@{MLPS[1]}"}):
        wrapped(input_ids=torch.ones(1, 8).long())
    assert list(seen.values()) == list(BY_THE_ENTRY.values())


@pytest.mark.parametrize("bound", [False, True])
def test_lora_merges_and_unmerges_as_in_fp32(bound):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(llama(), config)
    oracle = copy.deepcopy(wrapped)
    amp.apply(amp.decorate(wrapped, level="O2"), POLICIES["O2 bf16"] if bound else None)
    for change in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        for model in (wrapped, oracle):
            getattr(model, change)()
        assert all(map(torch.equal, wrapped.parameters(), oracle.parameters()))


@pytest.mark.parametrize("name", RUNS)
def test_lora_trains_at_o2_and_resumes(name, tmp_path):
    model, again = with_lora(llama()), with_lora(llama())
    seen = output_dtypes(model.get_base_model(), *(f"{path}.base_layer" for path in MLPS))
    before = masters(model)
    RUNS[name](POLICIES["O2"], model, tmp_path, False)
    RUNS[name](POLICIES["O2"], again, tmp_path, True)
    assert list(seen.values()) == list(BY_THE_ENTRY.values())
    assert torch.equal(masters(model), masters(again))
    assert (masters(model) != before).sum() == sum(p.numel() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_evaluation_and_generation_follow_a_policy_file(level, tmp_path):
    POLICIES[level].save(tmp_path / "policy.toml")
    model, oracle, data = llama(), amp.decorate(llama(), level=level), rows(1.0)[:4]
    seen = output_dtypes(model, *MLPS)
    settings = {"use_cpu": True, "predict_with_generate": True, "generation_max_length": 12}
    data = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in data]
    trainer = Seq2SeqTrainer(
        model, transformers.Seq2SeqTrainingArguments(tmp_path, **settings), policy=tmp_path / "policy.toml"
    )
    result, tokens = trainer.predict(data), torch.stack([row["input_ids"] for row in data])
    with amp.auto_cast(policy=POLICIES[level], model=oracle):
        loss, expected = oracle(tokens, tokens).loss, oracle.generate(tokens, max_length=12)
    assert result.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert (
        result.predictions[:, :12].tolist()
        == expected.tolist()
        == model.generate(tokens, max_length=12).tolist()
    )
    assert seen == BY_THE_ENTRY


def test_the_trainer_saves_the_masters_and_loads_the_best_of_them(tmp_path):
    model, data = llama(), rows(1.0)[:8]
    settings = {"max_steps": 2, "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 1e-3}
    trainer = Trainer(
        model,
        arguments(tmp_path, **settings, **worst),
        None,
        data,
        data,
        policy=POLICIES["O2"],
        scaler=SCALER,
    )
    trainer.train()
    assert trainer.state.best_global_step == 1
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert (saved.dtype, model.lm_head.weight.dtype) == (torch.float32, torch.float32)
    assert torch.equal(masters(saved), masters(model))
    assert not torch.equal(masters(model), masters(model).half().float())


def test_a_model_loaded_in_bf16_gets_masters_at_o1_and_no_loss_scale(tmp_path):
    model = llama().bfloat16()
    settings = arguments(tmp_path, max_steps=2, learning_rate=1e-4)
    trainer = Trainer(model, settings, train_dataset=rows(1.0), policy=amp.Policy(dtype="bfloat16"))
    trainer.train()
    assert trainer.state.log_history[0].items() >= {"loss_scale": 1, "skipped_steps": 0}.items()
    assert (model.model.norm.weight != 1).all() and (model.model.norm.weight.bfloat16() == 1).all()
    assert model.model.embed_tokens(torch.ones(1).long()).dtype == torch.bfloat16


def test_a_precision_of_the_trainers_own_is_an_error(tmp_path, monkeypatch):
    policy = POLICIES["O1"]
    for name in ("fp16", "bf16", "bf16_full_eval"):
        with pytest.raises(ValueError, match=f"{name}=True conflicts with policy="):
            Trainer(llama(), arguments(tmp_path, **{name: True}), policy=policy)
    with pytest.raises(ValueError, match="mixed_precision='bf16' conflicts with policy="):
        Accelerator(mixed_precision="bf16", policy=policy)
    with pytest.raises(ValueError, match="Received both `precision="):
        lightning_trainer(tmp_path, precision="bf16-mixed", plugins=Precision(policy))
    with pytest.raises(TypeError, match=r"class Hidden\(PolicyMixin"):
        type("Hidden", (transformers.Seq2SeqTrainer, PolicyMixin), {})
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(ValueError, match="ACCELERATE_MIXED_PRECISION"):
        Accelerator(cpu=True, policy=policy)


@pytest.fixture(autouse=True)
def no_state_from_another_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def one_weight():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def test_decorate_works_after_accelerate_has_wrapped_the_optimizer():
    layer = one_weight()
    layer, optimizer = accelerate.Accelerator(cpu=True).prepare(layer, torch.optim.Adam(layer.parameters()))
    amp.decorate(layer, optimizer, level="O2")
    scaler = amp.GradScaler()
    scaler.scale(layer.weight.float().sum() * 1e-3).backward()
    scaler.step(optimizer)
    assert layer.weight.item() == pytest.approx(0.999, abs=1e-6)


@pytest.mark.parametrize("together", [True, False])
def test_two_optimizers_share_accelerates_scale(together):
    handler = GradScalerKwargs(init_scale=8.0, growth_interval=1)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[handler], policy=amp.Policy(level="O2"))
    layers = accelerator.prepare(one_weight(), one_weight())
    optimizers = accelerator.prepare(*(torch.optim.SGD(each.parameters(), lr=0.125) for each in layers))
    for _ in range(2):
        for stepping in [optimizers] if together else [optimizers[:1], optimizers[1:]]:
            for each in stepping:
                each.zero_grad()
            accelerator.backward(sum(layer(torch.ones(1)).sum() for layer in layers))
            for layer in layers:
                accelerator.clip_grad_norm_(layer.parameters(), 100.0)
            for each in stepping:
                each.step()
    assert [layer.weight.item() for layer in layers] == [0.75, 0.75]


def test_accelerates_outputs_are_fp32_and_its_autocast_block_follows_the_policy():
    accelerator, x = Accelerator(cpu=True, policy=amp.Policy()), torch.full((1, 1), 1.0002)
    y = accelerator.prepare(one_weight())(x)
    assert (y.dtype, y.item()) == (torch.float32, 1)
    with accelerator.autocast():
        assert (x @ x).dtype == torch.float16
        with accelerator.autocast(AutocastKwargs(enabled=False)):
            assert (x @ x).dtype == torch.float32


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.model(**batch).loss)
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()
        if not self.trainer.scaler.skipped:
            self.lr_schedulers().step()


def test_lightnings_manual_optimization_matches_the_automatic_one_and_logs_the_scale(tmp_path):
    policy, models = POLICIES["O2"], [llama(), llama()]
    for kind, model, clip in zip((Task, Manual), models, (0.5, None), strict=True):
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path, kind.__name__, 0)
        settings = {"max_epochs": 1, "gradient_clip_val": clip, "logger": logger, "log_every_n_steps": 1}
        trainer = lightning_trainer(tmp_path, plugins=Precision(policy, scaler=SCALER), **settings)
        trainer.fit(kind(model, own_batches(policy)))
        logs = list(
            csv.DictReader((tmp_path / kind.__name__ / "version_0" / "metrics.csv").read_text().splitlines())
        )
        assert [float(each["loss_scale"]) for each in logs if each["loss_scale"]] == [
            1024,
            1024,
            2048,
            1024,
            1024,
            1024,
        ]
    assert torch.equal(*map(masters, models))


class Evaluated(Task):
    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=1)

    def predict_step(self, batch):
        return self.model.generate(batch["input_ids"], max_length=12)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_lightning_evaluates_and_generates_with_entries_from_either_module(prefix, tmp_path):
    policy = amp.Policy(level="O2", custom_black_list={f"linear@{prefix}model.layers.1.mlp"})
    model, batch = llama(), own_batches(policy)[0]
    oracle, seen = amp.decorate(copy.deepcopy(model), level="O2"), output_dtypes(model, *MLPS)
    with amp.auto_cast(policy=POLICIES["O2"], model=oracle):
        loss, tokens = oracle(**batch).loss, oracle.generate(batch["input_ids"], max_length=12)
    trainer, task = lightning_trainer(tmp_path, plugins=Precision(policy)), Evaluated(model, [])
    loader = torch.utils.data.DataLoader([batch], batch_size=None)
    assert trainer.validate(task, loader, verbose=False) == [{"loss": pytest.approx(loss.item(), rel=1e-6)}]
    assert torch.equal(trainer.predict(task, loader)[0], tokens)
    assert seen == BY_THE_ENTRY


@pytest.mark.parametrize("name", RUNS)
def test_a_cure_loses_no_batch_and_is_kept_in_the_checkpoint(name, tmp_path):
    model = cures_and_resumes(name, tmp_path)
    if name != "Lightning":  # which binds nothing to the model
        assert model(torch.ones(1, 4).long()).logits.isfinite().all()


def test_watching_alone_names_the_op_and_changes_nothing(tmp_path):
    settings = arguments(tmp_path, max_steps=1)
    trainer = Trainer(overflowing_llama(), settings, train_dataset=rows(1.0), policy=amp.Policy(), watch=True)
    with pytest.warns(RuntimeWarning, match="down_proj"):
        trainer.train()
    assert trainer.watcher.reports[0].culprit.module == "model.layers.1.mlp.down_proj"
    assert trainer.policy == amp.Policy()


def test_lightning_logs_only_the_repeated_pass(tmp_path):
    trainer = lightning_trainer(tmp_path, plugins=Precision(amp.Policy(), cure=True), max_steps=1)
    with pytest.warns(RuntimeWarning, match="Added"):
        trainer.fit(Task(overflowing_llama(), own_batches(amp.Policy())))
    assert trainer.callback_metrics["loss_epoch"].isfinite()


@pytest.mark.parametrize("name", RUNS)
def test_delayed_fp8_scaling_resumes_exactly(name, tmp_path):
    policy = amp.Policy("gpu-hopper", "bfloat16", recipe="fp8-delayed")
    steps = RUNS[name](policy, llama(), tmp_path, False)
    assert RUNS[name](policy, llama(1), tmp_path, True) == steps[STOP:]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_only_the_trained_ones_of_fp16_weights_become_fp32(level):
    model = torch.nn.Linear(2, 2).half()
    model.bias.requires_grad = False
    optimizer = torch.optim.Adagrad(model.parameters())
    Accelerator(cpu=True, policy=amp.Policy(level=level)).prepare(model, optimizer)
    assert [each.dtype for each in model.parameters()] == [torch.float32, torch.float16]
    assert optimizer.state[model.weight]["sum"].dtype == torch.float32


def test_micro_batches_add_up_in_fp32():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=512, policy=POLICIES["O2 bf16"])
    layer = one_weight()
    layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    for _ in range(512):
        with accelerator.accumulate(layer):
            accelerator.backward(layer(torch.ones(1)).sum())
            optimizer.step()
            optimizer.zero_grad()
    assert layer.weight.item() == pytest.approx(0.9)


@pytest.mark.parametrize("name", RUNS)
def test_an_entry_that_took_no_effect_is_named_once(name, tmp_path):
    with pytest.warns(UserWarning) as caught:
        RUNS[name](amp.Policy(custom_black_list={"gelu@lm_head", *ENTRY}), llama(), tmp_path, False)
    (message,) = (str(each.message) for each in caught if "list entry" in str(each.message))
    assert "'gelu@lm_head'" in message and "took no effect" in message


@pytest.mark.parametrize("name", RUNS)
def test_a_model_that_comes_in_16_bits_resumes_exactly(name, tmp_path):
    model, resumed = llama().bfloat16(), llama(1).bfloat16()
    for each in (model, resumed):
        RUNS[name](POLICIES["O2 bf16"], each, tmp_path, each is resumed)
    assert torch.equal(masters(model), masters(resumed))


def test_lightning_runs_lbfgs_in_fp16(tmp_path):
    class Fit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = one_weight()

        def training_step(self, batch):
            return (self.layer(batch).float() - 3).square().sum()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    trainer = lightning_trainer(tmp_path, plugins=Precision(amp.Policy(level="O2")), max_steps=1)
    trainer.fit(task := Fit(), torch.utils.data.DataLoader([torch.ones(1)]))
    assert task.layer.weight.item() == pytest.approx(3, rel=2.0**-10)


def test_a_scaler_in_place_of_its_settings_is_explained():
    with pytest.raises(TypeError, match="dict of GradScaler's keywords"):
        Precision(amp.Policy(), scaler=amp.GradScaler())
