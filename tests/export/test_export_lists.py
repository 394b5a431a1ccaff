"""`amp export`: each target's own rules, applied to what we write, must give the policy's behaviour."""

import csv
import json
from pathlib import Path

import pytest
from helpers import DATA, FP32, TARGETS

from amp import Policy
from amp.cli import main
from amp.export import to_ascend, to_paddle
from amp.export.targets import target_named
from amp.policy.targets import table
from amp.policy.vocabulary import OPS

PADDLE = json.loads(Path(__file__).with_name("paddle-lists.json").read_text())
CANN = json.loads(Path(__file__).with_name("cann-lists.json").read_text())
with open(DATA / "op-facts.csv") as file:
    FACTS = list(csv.DictReader(file))
LEVELS = [("OD", True), ("O1", True), ("O2", True), ("O2", False)]


def in_paddle(settings, name):
    """What Paddle 3.3.1 does to an op under these arguments."""
    assert not set(settings["custom_white_list"]) & set(settings["custom_black_list"])
    for colour in ("white", "black"):
        if name in settings[f"custom_{colour}_list"]:
            return colour
    for colour in ("white", "black"):
        if name in PADDLE[f"{colour} {settings['dtype']} {settings['level']}"]:
            return colour
    usual = {("OD", True): "black", ("O2", False): "white"}
    return usual.get((settings["level"], settings["use_promote"]), "follows")


def in_policy(policy, op):
    lowered = [policy.explain(op, given).dtype != FP32 for given in (FP32, policy.dtype)]
    return ["black", "follows", "white"][sum(lowered)]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["export", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


@pytest.fixture
def saved(tmp_path):
    Policy("npu", custom_black_list={"gelu"}).save(tmp_path / "policy.toml")
    return tmp_path / "policy.toml"


def test_paddle_names_are_ones_that_paddle_is_known_to_match():
    known = {row["paddle_name"] for row in FACTS} | {"depthwise_conv2d", "elementwise_pow"}
    known.update(*(names for key, names in PADDLE.items() if key != "source"))
    names = table("paddle")["names"]
    assert {name for each in names.values() for name in each} <= known
    assert all(row["paddle_name"] in names[row["op"]] for row in FACTS if row["paddle_name"])
    assert names.keys() | table("ascend")["names"].keys() <= OPS.keys()


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(("level", "promote"), LEVELS)
def test_targets_do_what_the_policy_does_or_say_that_they_are_safer(device, dtype, level, promote):
    policy = Policy(device, dtype, level, {"softmax"}, {"gelu"}, promote)
    paddle, ascend = to_paddle(policy), to_ascend(policy)
    added = {n: key[:5] for key, edits in ascend.settings.items() for n in edits["to-add"]}
    for target, notes, actual in (
        ("paddle", paddle.notes, lambda name: in_paddle(paddle.settings, name)),
        ("ascend", ascend.notes, lambda name: added.get(name, "follows")),
    ):
        for op, names in table(target)["names"].items():
            for name in names:
                if actual(name) != in_policy(policy, op):
                    assert actual(name) == "black", (target, op, name)
                    assert name in " ".join(notes), (target, op, name)


def test_the_profiles_own_lists_are_carried_over():
    settings = to_paddle(Policy("gpu", custom_black_list={"add", "attention"})).settings
    assert {"elementwise_add", "flash_attn", "log1p", "rms_norm", "p_norm"} <= set(
        settings["custom_black_list"]
    )
    assert "conv2d_transpose" in settings["custom_white_list"]
    assert "exp" not in settings["custom_black_list"]  # Paddle has it there already


@pytest.mark.parametrize("export", [to_paddle, to_ascend])
@pytest.mark.parametrize(
    ("lists", "widened"),
    [
        ({"custom_black_list": {"gelu@blocks.3"}}, {"custom_black_list": {"gelu"}}),
        ({"custom_black_list": {"gelu@a"}, "custom_white_list": {"gelu"}}, {"custom_black_list": {"gelu"}}),
        ({"custom_black_list": {"linear@head"}}, {"custom_black_list": {"linear", "matmul"}}),
        ({"custom_black_list": {"conv1d"}}, {"custom_black_list": {"conv1d", "conv2d"}}),
        ({"custom_black_list": {"*@head"}}, {"level": "O0"}),
        ({"custom_white_list": {"softmax@attention"}}, {}),
        ({"custom_white_list": {"tensordot"}}, {}),
    ],
)
def test_an_inexpressible_entry_is_refused_or_widened_towards_fp32(export, lists, widened):
    (entry,) = lists.get("custom_black_list") or lists["custom_white_list"]
    with pytest.raises(ValueError, match="--widen") as refusal:
        export(Policy("gpu", **lists))
    settings, notes = export(Policy("gpu", **lists), widen=True)
    assert settings == export(Policy("gpu", **widened)).settings
    assert entry in str(refusal.value)
    assert entry in notes[0]


def test_the_lists_of_paddles_gpt_configs_come_back_as_they_were():
    black = ["c_softmax_with_cross_entropy", "elementwise_div", "reduce_sum"]
    policy = Policy("gpu", level="O2", custom_white_list=["fused_rms_norm"], custom_black_list=black)
    plain = to_paddle(Policy("gpu", level="O2")).settings
    settings = to_paddle(policy).settings
    assert sorted({*settings["custom_black_list"]} - {*plain["custom_black_list"]}) == black
    assert {*settings["custom_white_list"]} - {*plain["custom_white_list"]} == {"fused_rms_norm"}


def test_a_black_op_with_no_name_is_refused_even_when_widening():
    with pytest.raises(ValueError, match="'masked_fill' has no known name in Paddle"):
        to_paddle(Policy(custom_black_list={"masked_fill"}), widen=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("colour", ["white", "black"])
def test_every_name_of_paddles_own_is_accepted(colour, dtype):
    shared = {"conv2d", "max_pool2d_with_index", "mean", "reduce_mean", "square", "reduce_sum"}
    shared |= {"matmul", "matmul_v2", "linear_v2", "fused_gemm_epilogue"}  # they go with other ops
    shared |= {"bilinear_tensor_product"}  # which amp calls bilinear
    names = {name for key, each in PADDLE.items() if key != "source" for name in each} - shared
    known = {name for each in table("paddle")["names"].values() for name in each} | set(
        table("paddle")["own"]
    )
    for name in sorted(names):
        policy = Policy("gpu", dtype, **{f"custom_{colour}_list": {name}})
        settings = to_paddle(policy, widen=name not in known or "interp" in name).settings
        assert name not in known or in_paddle(settings, name) == colour, name


def test_a_product_that_loses_16_bits_to_a_shared_name_is_never_silent(tmp_path):
    (tmp_path / "chip.toml").write_text(
        'format_version = 1\ndtypes = ["float16"]\nlists.white = ["conv2d"]\n'
    )
    policy = Policy(tmp_path / "chip.toml")
    with pytest.raises(ValueError, match="conv1d, conv2d all as conv2d"):
        to_paddle(policy)
    assert "mixed precision is off" in " ".join(to_paddle(policy, widen=True).notes)
    both = target_named("paddle").as_run(policy, {"conv2d"})[0]
    assert in_paddle(to_paddle(both).settings, "conv2d") == "white"


def test_a_recipe_is_refused_or_left_out_openly():
    policy = Policy("cpu", "bfloat16", recipe="mxfp8", keep_16bit={"linear@head"})
    with pytest.raises(ValueError, match="no recipes, such as mxfp8"):
        to_paddle(policy)
    assert to_ascend(policy, widen=True).settings == to_ascend(Policy("cpu", "bfloat16")).settings


def test_entries_that_change_nothing_need_no_widening():
    policy = Policy("xpu2", custom_black_list={"exp@head", "reshape"}, custom_white_list={"einsum"})
    settings, notes = to_paddle(policy)
    assert settings == to_paddle(Policy("xpu2")).settings
    assert "'einsum' is exported as black" in " ".join(notes)
    assert "'reshape' is left out" in " ".join(notes)


def test_ascend_edits_its_built_in_lists_when_it_is_shown_them(tmp_path):
    flags = {"Relu": "true", "Add": "false", "Gelu": "true", "Exp": "false", "MatMul": "true"}
    info = {name: {"precision_reduce": {"flag": flag}} for name, flag in flags.items()}
    (tmp_path / "info.json").write_text(json.dumps({**info, "Mul": {}}), "utf-8-sig")
    settings = to_ascend(Policy("npu", custom_black_list={"gelu"}), ops_info=tmp_path / "info.json").settings
    assert (settings["white-list"]["to-remove"], settings["black-list"]["to-remove"]) == (["Relu"], ["Add"])
    added = {*settings["white-list"]["to-add"], *settings["black-list"]["to-add"]}
    assert added & {*flags, "Mul"} == {"Gelu"}


def ops_info_of(chip, folder):
    """Write the chip's built-in lists in several files, as newer releases do."""
    for part, flag in (("white", "true"), ("black", "false"), ("gray", None)):
        info = {"precision_reduce": {"flag": flag}} if flag else {}
        types = dict.fromkeys(CANN[f"{part} {chip}"], info)
        (folder / f"aic-ascend{chip}-ops-info-{part}.json").write_text(json.dumps(types))
    return sorted(folder.glob("aic-*"))


def in_cann(settings, chip, name):
    """What CANN does to an op type under this mixlist."""
    built_in = next((colour for colour in ("white", "black") if name in CANN[f"{colour} {chip}"]), "follows")
    for colour in ("white", "black"):
        edits = settings.get(f"{colour}-list", {})
        if name in edits.get("to-add", ()):
            return colour
        if name in edits.get("to-remove", ()):
            assert built_in == colour
            return "follows"
    return built_in


def test_ascend_names_are_types_that_cann_has():
    known = {name for key, names in CANN.items() if key != "source" for name in names}
    assert {name for each in table("ascend")["names"].values() for name in each} == known


@pytest.mark.parametrize(
    ("ops", "types"),
    [
        ({"layer_norm"}, ["LayerNorm", "LayerNormV3", "LayerNormV4", "AddLayerNorm"]),
        ({"sum"}, ["ReduceSum", "ReduceSumD"]),
        ({"linear", "matmul"}, ["MatMulV2", "MatMulV3", "BatchMatMulV3", "FullyConnection"]),
        ({"batch_norm", "scatter"}, ["BatchNormV3", "ScatterElementsV2"]),
        ({"conv_transpose"}, ["Conv2DTransposeD", "Conv2DTransposeV2"]),
        ({"cross_entropy", "mse_loss", "pow"}, ["CrossEntropyLoss", "MSELossV2", "Pows"]),
        ({"cumsum", "gelu", "group_norm"}, ["CumsumD", "GeluV2", "GroupNormV2"]),
    ],
)
def test_a_black_op_is_black_as_whichever_type_the_compiler_picks(ops, types):
    settings = to_ascend(Policy("npu", level="O2", custom_black_list=ops)).settings
    assert {in_cann(settings, "910b", name) for name in types} == {"black"}


@pytest.mark.parametrize(("device", "chip"), [("npu-910", "910"), ("npu-a2", "910b")])
def test_canns_real_lists_become_the_profiles_and_lose_no_black_type(device, chip, tmp_path):
    policy = Policy(device)
    settings = to_ascend(policy, ops_info=ops_info_of(chip, tmp_path)).settings
    for op, names in table("ascend")["names"].items():
        assert {in_cann(settings, chip, name) for name in names} == {in_policy(policy, op)}, op
    assert {in_cann(settings, chip, name) for name in CANN[f"black {chip}"]} == {"black"}


@pytest.mark.parametrize("device", ["npu-910", "npu-a2", "npu-950"])
def test_a_loss_with_no_fp16_kernel_in_cann_is_never_lowered(device):
    settings = to_ascend(Policy(device, level="O2", use_promote=False)).settings
    assert {"NLLLoss", "CTCLossV2"} <= set(settings["black-list"]["to-add"])


def test_several_ops_info_files_are_named_one_by_one_or_by_their_folder(saved, capsys):
    files = ops_info_of("910b", saved.parent)
    repeated = run(capsys, saved, "--to", "ascend", *(x for file in files for x in ("--ops-info", file)))
    assert repeated == run(capsys, saved, "--to", "ascend", "--ops-info", saved.parent)
    assert "RmsNorm" in json.loads(repeated[1])["white-list"]["to-remove"]
    assert "Log" not in json.loads(repeated[1])["black-list"]["to-add"]
    assert run(capsys, saved, "--to", "ascend", "--ops-info", saved.parent, "-o", files[0])[0] == 2


def test_a_type_that_ops_info_files_disagree_on_is_always_added(tmp_path):
    with pytest.raises(ValueError, match="holds no ops-info file"):
        to_ascend(Policy("npu"), ops_info=tmp_path)
    for flag in ("false", "true"):
        info = {name: {"precision_reduce": {"flag": flag}} for name in ("Exp", "MatMul")}
        (tmp_path / f"aic-ascend910b-ops-info-{flag}.json").write_text(json.dumps(info))
    settings = to_ascend(Policy("npu"), ops_info=tmp_path).settings
    assert "Exp" in settings["black-list"]["to-add"]
    assert "MatMul" in settings["white-list"]["to-add"]


@pytest.mark.parametrize(
    "text", ["", "[1]", "{}", '{"Add": {"precision_reduce": 3}}', "[" * 100_000], ids=len
)
def test_a_bad_ops_info_file_is_named(text, saved, capsys):
    saved.with_name("info.json").write_text(text)
    code, out, err = run(capsys, saved, "--to", "ascend", "--ops-info", saved.with_name("info.json"))
    assert (code, out) == (2, "")
    assert "info.json" in err


@pytest.mark.parametrize(("target", "export"), [("paddle", to_paddle), ("Ascend", to_ascend)])
def test_the_command_prints_json_or_writes_it(target, export, saved, capsys):
    code, out, err = run(capsys, saved, "--to", target)
    assert (code, json.loads(out)) == (0, export(saved).settings)
    assert err.startswith("note: ")
    assert run(capsys, saved, "--to", target, "-o", saved.with_name("out.json"))[:2] == (0, "")
    assert saved.with_name("out.json").read_text() == out


def test_the_command_loses_no_file(saved, capsys):
    Policy(custom_black_list={"gelu@a"}).save(saved)
    before, output = saved.read_text(), saved.with_name("out.json")
    output.write_text("old")
    assert run(capsys, saved, "--to", "paddle", "-o", output)[0] == 2
    assert run(capsys, saved, "--to", "paddle", "--widen", "-o", saved)[0] == 2
    assert "did you mean 'paddle'" in run(capsys, saved, "--to", "padle", "-o", output)[2]
    assert (saved.read_text(), output.read_text()) == (before, "old")
