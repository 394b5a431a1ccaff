"""Recipes in policies, recipe files, and profiles that extend others."""

import codecs
import dataclasses
import pickle
import shutil

import pytest
from helpers import BF16, DATA, FP16, FP32

import amp
from amp.formats.recipes import TENSOR, Group, Multiples, Quantiser, Scale
from amp.formats.records import ELEMENT_FORMATS
from amp.policy.devices import get_profile
from amp.policy.profile_files import builtin_profiles
from amp.policy.recipes import builtin_recipes, get_recipe

SAMPLES = DATA / "format-2"
E4M3, E5M2 = ELEMENT_FORMATS["e4m3"], ELEMENT_FORMATS["e5m2"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA, tmp_path / "my run") / "format-2"


def test_the_recipes_that_ship():
    fp8 = {f"fp8-{kind}" for kind in ("tensorwise", "delayed", "rowwise", "blockwise")}
    assert set(builtin_recipes()) == {*fp8, "mxfp8", "nvfp4", "hif8"}
    for recipe in builtin_recipes().values():
        assert recipe.description and {"rules", "multiples"} <= dict(recipe.sources).keys()
    assert get_recipe(" FP8_Rowwise ") is builtin_recipes()["fp8-rowwise"]


def test_a_recipe_file_opens_whole():
    recipe = get_recipe(SAMPLES / "recipe.toml")
    of_input = Quantiser(E4M3, Group(1, 32), Scale.OCP_FLOOR, least_amax=1e-12)
    assert recipe.products == (
        (of_input, None),
        (
            Quantiser(E5M2, TENSOR, Scale.DELAYED, stochastic=True, saturates=False),
            Quantiser(E4M3, Group(16, 32), Scale.POWER_OF_TWO),
        ),
        (
            Quantiser(E5M2, Group(1, 32), Scale.OCP_FLOOR, stochastic=True, rotates=True),
            of_input._replace(rotates=True),
        ),
    )
    assert (recipe.name, recipe.history, recipe.margin) == ("example", 16, 1)
    assert recipe.multiples == Multiples(16, 32, 4)  # the rotation takes 16 tokens at a time


def test_a_policy_and_a_profile_of_format_2_open_whole():
    policy = amp.Policy.load(SAMPLES / "policy.toml")
    lists = {"custom_black_list": {"gelu"}, "keep_16bit": {"*@lm_head"}}
    assert policy == amp.Policy(SAMPLES / "profile.toml", BF16, recipe=SAMPLES / "recipe.toml", **lists)
    profile = policy.profile
    assert (profile.name, profile.aliases, profile.dtypes, profile.saturates) == (
        "heir",
        (),
        (FP16, BF16),
        False,
    )
    assert (profile.white, profile.black, profile.black_at_o2) == (
        {"linear", "conv2d"},
        {"log"},
        {"embedding"},
    )
    assert profile.missing_kernels == {FP16: {"erf"}, BF16: {"tanh"}}
    assert profile.arithmetic == {("matmul", FP32): "hf32", ("conv", FP32): "tf32"}
    assert (profile.sources["recipes"], profile.hardware) == ("Made up too.", ("npu", ("Example*",)))
    assert [each.name for each in profile.recipes] == ["mxfp8", "example"]


@pytest.mark.parametrize("name", ["policy.toml", "profile.toml", "recipe.toml"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", " \r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: (
            text.replace("e4m3", "E4M3").replace("mxfp8", "MXFP8").replace("group", "Group").encode()
        ),
        lambda text: text.replace('"./recipe.toml"', r"'.\recipe.toml'").replace("add =", "ADD =").encode(),
    ],
    ids=["bom-crlf", "utf-16", "case", "windows-path"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(folder, name, resave):
    clean = amp.Policy.load(folder / "policy.toml")
    profile = vars(clean.profile)
    (folder / name).write_bytes(resave((folder / name).read_text()))
    assert (amp.Policy.load(folder / "policy.toml"), vars(clean.profile)) == (clean, profile)


def test_saved_files_move_together_and_take_the_oldest_version(folder):
    policy = amp.Policy.load(folder / "policy.toml")
    policy.save(folder / "saved.toml", reasons={"*@lm_head": "customary"})
    text = (folder / "saved.toml").read_text()
    assert all(part in text for part in ("format_version = 2", '"./recipe.toml"', "# customary"))
    assert amp.Policy.load(folder / "saved.toml") == policy == pickle.loads(pickle.dumps(policy))
    amp.Policy("gpu").save(folder / "plain.toml")
    text = (folder / "plain.toml").read_text()
    assert ("format_version = 1" in text, "keep_16bit" in text, "recipe" in text) == (True, False, False)


def test_an_edit_shows_through_the_files_that_name_it(folder):
    def edit(path, old, new):
        path.write_text(path.read_text().replace(old, new))

    before = amp.Policy.load(folder / "policy.toml")
    edit(folder / "recipe.toml", "margin = 1", "margin = 2")
    edit(folder.parent / "format-1" / "profile.toml", '"embedding"', '"scatter"')
    after = amp.Policy.load(folder / "policy.toml")
    assert (after != before, after.explain("linear").recipe.margin) == (True, 2)
    assert after.profile.black_at_o2 == {"scatter"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name = "x"', "the input of forward: it has no format"),
        ('all.format = "e4m4"', "did you mean 'e4m3'"),
        ('all.format = "none"', "quantises nothing"),
        ('all = "e4m3"', "all must be a table"),
        ('all = {format = "e4m3", scael = "amax"}', "did you mean 'scale'"),
        ('all = {format = "e4m3", scale = "pow2"}', "unknown scale"),
        *[
            (f'all = {{format = "e4m3", group = {group}}}', "multiples of 16")
            for group in (24, 0, "true", [8, 16])
        ],
        ('all = {format = "e4m3", group = 32, scale = "delayed"}', "for a whole tensor"),
        ('all = {format = "e2m1", scale = "two-level"}', "needs groups"),
        ('all = {format = "e4m3", least_amax = nan}', "from 0 to 1"),
        ('all = {format = "e4m3", scale = "delayed", hadamard = true}', "before any rotation"),
        ('all.format = "e4m3"\ninput.hadamard = true', "rotates one factor alone"),
        ('all.format = "e4m3"\nforward.gradient.group = 32', "unknown key 'gradient'"),
        ('all.format = "e4m3"\nmargin = 1', "serves only"),
        ('all.format = "e4m3"\nmultiples.tokens = 0', "tokens must be a whole number from 1"),
        ("format_version = 2", "version 2 is newer"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_name_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=f"bad.toml.*{cause}"):
        amp.Policy(recipe=tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "other.toml"', "extends itself"),
        ('extends = "gpu-hoper"', "did you mean 'gpu-hopper'"),
        ('extends = "absent.toml"', "absent.toml does not exist"),
        ('extends = ""', "unknown device"),
        ('extends = "gpu"\nlists.white.remove = ["gelu"]', "does not inherit"),
        ('extends = "gpu"\nlists.white.add = ["exp"]', "both the white and a black list"),
        ('extends = "gpu"\nlists.white = {add = ["mm"], remove = ["matmul"]}', "both adds and removes"),
        ('extends = "gpu"\nrecipes = ["mxfp"]', "did you mean 'mxfp8'"),
    ],
)
def test_a_bad_heir_is_refused_with_its_name_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    (tmp_path / "other.toml").write_text('extends = "bad.toml"')
    with pytest.raises((ValueError, FileNotFoundError), match=f"bad.toml.*{cause}"):
        get_profile(tmp_path / "bad.toml")


def test_the_three_tiers():
    policy = amp.Policy(
        recipe="mxfp8", keep_16bit={"linear@blocks.0", "*@head"}, custom_black_list={"*@blocks.0.gate"}
    )
    decided = [
        policy.explain("linear", module=path) for path in ("blocks.1.up", "blocks.0.up", "blocks.0.gate")
    ]
    assert [(each.dtype, each.recipe) for each in decided] == [
        (FP16, get_recipe("mxfp8")),
        (FP16, None),
        (FP32, None),
    ]
    assert "quantised by mxfp8" in decided[0].reason
    assert "'linear@blocks.0' is on keep_16bit" in decided[1].reason
    assert policy.explain("matmul", module="head").recipe is None
    assert [policy.explain(op).recipe for op in ("conv2d", "attention", "einsum", "gelu")] == [None] * 4
    assert policy.explain("linear", "float64").recipe is None
    assert dataclasses.replace(policy, level="O0").explain("linear").recipe is None
    assert dataclasses.replace(policy, recipe="hif8").explain("mm").recipe.name == "hif8"


@pytest.mark.parametrize(
    ("op", "shapes", "cause"),
    [
        ("linear", [(4, 8, 64), (32, 64)], "quantised by mxfp8"),
        ("linear", [(48, 64), (32, 64)], "tokens to be a multiple of 32, not 48"),
        ("linear", [(32, 64), (10, 64)], "out_features to be a multiple of 32, not 10"),
        ("matmul", [(32, 48), (48, 64)], "in_features to be a multiple of 32, not 48"),
        ("matmul", [(2, 32, 32), (2, 32, 32)], "no linear layer's product"),
    ],
)
def test_explain_says_why_a_shape_stays_in_16_bits(op, shapes, cause):
    decision = amp.Policy(recipe="mxfp8").explain(op, shapes=shapes)
    assert (decision.dtype, cause in decision.reason) == (FP16, True)
    assert (decision.recipe is not None) == ("quantised by" in decision.reason)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "fp8"}, "unknown recipe 'fp8'.*Choose from fp8-blockwise"),
        ({"recipe": 8}, "a name such as"),
        ({"recipe": "absent.toml"}, "recipe file .*absent.toml does not exist"),
        ({"recipe": "mxfp8", "keep_16bit": "linear"}, "takes a set"),
        ({"recipe": "mxfp8", "keep_16bit": {"mm"}, "custom_black_list": {"matmul"}}, "remove it from one"),
        ({"recipe": "mxfp8", "policy": amp.Policy()}, "already holds"),
        (
            {"recipe": "mxfp8", "device": "gpu-hopper"},
            "own .*fp8-blockwise.*has it: cpu, gpu-blackwell, mps, npu-950",
        ),
        ({"recipe": "hif8", "device": "npu"}, "npu-a2 lacks the recipe hif8; it has none"),
    ],
)
def test_bad_settings_are_refused_with_the_way_out(settings, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        amp.auto_cast(**settings)


def test_an_entry_that_matches_nothing_warns():
    with pytest.warns(match="'\\*@haed' matched no op"), amp.auto_cast(recipe="hif8", keep_16bit={"*@haed"}):
        amp.nn.Sequential(amp.nn.Linear(2, 2))(amp.tensor([[1.0, 2.0]]))


def test_which_device_has_which_recipe():
    ada = {"fp8-tensorwise", "fp8-delayed", "fp8-rowwise"}
    expected = {
        "cpu": set(builtin_recipes()),
        "mps": set(builtin_recipes()),
        "pytorch": set(builtin_recipes()),
        "gpu-ada": ada,
        "gpu-hopper": {*ada, "fp8-blockwise"},
        "gpu-blackwell": {*ada, "fp8-blockwise", "mxfp8", "nvfp4"},
        "npu-950": {"fp8-tensorwise", "fp8-delayed", "mxfp8", "hif8"},
    }
    for profile in builtin_profiles():
        found = {name for name, recipe in builtin_recipes().items() if profile.runs(recipe)}
        assert found == expected.get(profile.name, set())
        assert ("recipes" in profile.sources) == bool(found)


def test_a_users_recipe_needs_hardware_for_its_elements_and_groups(tmp_path):
    (tmp_path / "floor.toml").write_text('all = { format = "e4m3", group = 32, scale = "ocp-floor" }')
    recipe = get_recipe(tmp_path / "floor.toml")
    having = [profile.name for profile in builtin_profiles() if profile.runs(recipe)]
    assert having == ["cpu", "gpu-blackwell", "mps", "npu-950", "pytorch"]
