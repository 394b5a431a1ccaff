"""Policy and profile files, as `save` writes them and as people do."""

import codecs
import os
import shutil

import pytest
from helpers import BF16, DATA, FP16, FP32, floats, product_dtype

import amp
from amp.policy.devices import get_profile
from amp.support.files import write_text

FIXTURES = DATA / "format-1"
READERS = {"policy.toml": amp.Policy.load, "profile.toml": get_profile}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "my run")


def test_a_policy_of_format_1_opens_whole():
    assert amp.Policy.load(FIXTURES / "policy.toml") == amp.Policy(
        FIXTURES / "profile.toml", BF16, "O2", {"softmax", "linear@encoder.*"}, {"*@lm_head", "gelu"}, False
    )


def test_a_profile_of_format_1_opens_whole():
    path = (FIXTURES / "profile.toml").resolve()
    assert vars(get_profile(path)) == {
        "name": "example",
        "source": str(path),
        "path": path,
        "description": "Every key of format version 1",
        "aliases": ("sample",),
        "dtypes": (FP16, BF16),
        "saturates": True,
        "white": {"linear", "matmul"},
        "black": {"exp", "softmax"},
        "black_at_o2": {"embedding"},
        "missing_kernels": {FP16: {"erf"}, BF16: {"erf", "tanh"}},
        "arithmetic": {("matmul", FP32): "hf32", ("matmul", FP16): "int16", ("conv", FP32): "tf32"},
        "sources": {"lists": "Made up for the tests."},
        "recipes": (),
        "emulates_recipes": False,
        "hardware": ("", ()),
        "missing_backward_kernels": {},
        "flushed_subnormals": set(),
        "blind_finite_check": set(),
        "lineage": (path,),
    }


def shouted(text):
    for word in ("format_version", "dtype", "level", "white", "black", "softmax", "overflow", "saturate"):
        text = text.replace(word, word.upper())
    return text.replace("[lists]", "[Lists]").replace("hf32", "HF32").replace("O2", "o2")


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: ("\n\n" + text.replace("\n", " \t\n\n")).rstrip().encode(),
        lambda text: shouted(text).encode(),
        lambda text: text.replace("bfloat16", "BF16").replace("float16", "half").encode(),
        lambda text: (
            text.replace("float32", "fp32").replace('"./profile.toml"', r"'.\profile.toml'").encode()
        ),
        lambda text: text.replace("format_version = 1", "").encode(),
    ],
    ids=["bom-crlf", "cr", "utf-16", "utf-16-be", "blanks", "case", "dtypes", "windows-path", "no-version"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(folder, name, resave):
    path = folder / name
    clean = READERS[name](path)
    path.write_bytes(resave(path.read_text()))
    assert vars(READERS[name](path)) == vars(clean)


BAD_ANYWHERE = [
    (b"format_version = 4\nfuture_key = 1", "version 4 is newer"),
    (b'format_version = "1"', "whole number"),
    (b"dtipe = 1", "unknown key 'dtipe'; did you mean 'dtype"),
    (b"format_version = 1\nFormat_Version = 1", "appears twice"),
    (b"# only a comment", "empty"),
    (b"level = O1", "not valid TOML.*line 1"),
    ("\nlevel =\xa0'O1'".encode(), "not valid TOML.*line 2, column 8"),
    (b"\n# caf\xe9", "line 2: not UTF-8"),
    (b"a = " + b"[" * 5000, "nested too deeply"),
    (b"\n" + b"a." * 100_000 + b"a = 1", "line 2: a key has over 8 dotted parts"),
    (b"[" + b"'#' . " * 100_000 + b"a]", "dotted parts"),
    (b'a = """\n\'\\""""\nb = {' + b'"=\\"".' * 100_000 + b"a = 1}", "line 3.*dotted parts"),
    (b'a = "' + b'\\"' * 400_000, "not valid TOML"),
    (b"#" * (2**20 + 1), "over the limit of 1 MB"),
]
BAD_POLICIES = [
    (b'loss_scale = "1024"', "loss_scale must be a number"),
    (b"loss_scale = inf", "loss_scale must be positive and finite"),
    (b'custom_black_list = "gelu"', "must be a list in brackets"),
    (b'custom_black_list = ["geluu"]', "did you mean 'gelu'"),
    (b'use_promote = "no"', "true or false"),
    (b'device = "xpu2"\ndtype = "bf16"', "no bfloat16"),
]
BAD_PROFILES = [
    (b"format_version = 4", "version 4 is newer"),
    (b'extends = "gpu"\nflushed_subnormals = ["int8"]', "int8"),
    (b'extends = "gpu"\nflushed_subnormals = "float16"', "a list in brackets"),
    (b'extends = "gpu"\narithmetic.conv.fp16 = "bf16"', "only fp32 operands"),
    (b'name = "x"', "no 16-bit dtype"),
    *[
        (b'dtypes = ["fp16"]\n' + line, cause)
        for line, cause in [
            (b'overflow = "wrap"', "unknown overflow"),
            (b"lists.gray = []", "unknown key 'gray'"),
            (b'lists = {white = ["mm"], black = ["matmul"]}', "both"),
            (b'missing_kernels = {fp16 = ["erf"], half = ["exp"]}', "same dtype"),
            (b'arithmetic.matmul.fp32 = "tf23"', "did you mean 'tf32'"),
            (b'arithmetic.matmul.fp64 = "tf32"', "always runs exactly"),
        ]
    ],
]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("policy.toml", *case) for case in BAD_ANYWHERE + BAD_POLICIES]
    + [("profile.toml", *case) for case in BAD_ANYWHERE + BAD_PROFILES],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        READERS[name](tmp_path / name)


def test_missing_files_and_folders(folder):
    (folder / "profile.toml").unlink()
    with pytest.raises(FileNotFoundError, match=r"policy\.toml.*profile\.toml does not exist"):
        amp.Policy.load(folder / "policy.toml")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        amp.Policy.load(folder)
    with pytest.raises(FileNotFoundError, match="create it first"):
        amp.Policy().save(folder / "absent" / "policy.toml")


def test_a_saved_policy_keeps_hostile_text_as_text_and_moves_with_its_profile(folder):
    entry = 'linear@a"b\\c #é'
    policy = amp.Policy(folder / "profile.toml", "bf16", "OD", ["exp"], [entry], use_promote=False)
    policy.save(folder / "saved.toml", reasons={entry: 'why\nlevel = "O2"'}, header="one\ntwo\x1b")
    assert amp.Policy.load(folder / "saved.toml") == policy
    moved = folder.rename(folder.with_name("moved"))
    assert amp.Policy.load(moved / "saved.toml").profile.path == (moved / "profile.toml").resolve()


def test_an_edit_takes_effect_at_the_next_entry(tmp_path):
    path = tmp_path / "policy.toml"
    for spelling, dtype in (("fp16", FP16), ("bf16", BF16)):
        path.write_text(f'dtype = "{spelling}"')
        with amp.auto_cast(policy=str(path)):
            assert product_dtype() == dtype


def test_a_new_device_is_one_file():
    with pytest.warns(RuntimeWarning, match="example saturated"):  # noqa: SIM117
        with amp.auto_cast(device=FIXTURES / "profile.toml"):
            assert amp.matmul(floats([300]), floats([300])).item() == 65504


def test_a_write_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / ("n" * 250), tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_write_never_replaces_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        amp.Policy().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("name", ["a\x9b2Jb", "a\u202eb", "a\U000e0041b", 'a"\\b', "编码器", "a." * 40 + "b"])
def test_any_name_is_saved_as_printable_text_and_comes_back(name, tmp_path):
    profile = shutil.copy(FIXTURES / "profile.toml", tmp_path / "a\u202eb.toml")
    policy = amp.Policy(profile, custom_black_list=[f"linear@{name}"])
    policy.save(path := tmp_path / "policy.toml", reasons={f"linear@{name}": name}, header=name)
    text = path.read_text("utf-8")
    assert text.replace("\n", "").isprintable()
    assert ("编码器" in text) == (name == "编码器")
    assert amp.Policy.load(path) == policy
