"""What a newcomer gets from a report: its subject, its words, and lines that work when they are pasted."""

import html
import math
import re
import runpy

import pytest
from helpers import ROOT

import amp
from amp.tuning.report import words


@pytest.fixture
def houses():
    return runpy.run_path(str(ROOT / "examples" / "broken_model.py"))["build"]()


def pasted(text):
    return "\n".join(
        line[4:] for line in text.partition("What to do next")[2].splitlines() if line.startswith("    ")
    )


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("tool", [amp.diagnose, amp.tune])
def test_the_lines_of_a_report_cure_the_model(houses, tool, level):
    model, loss_fn, batches = houses
    exact = loss_fn(model, batches[0]).item()
    lines = pasted(str(tool(*houses, policy=amp.Policy("gpu", level=level))))
    scope = {
        "model": model,
        "optimizer": amp.optim.SGD(model.parameters(), 0.1),
        "run": lambda: loss_fn(model, batches[0]),
    }
    exec(f"{lines}\n    loss = run()\nscaler.scale(loss).backward()", scope)
    assert scope["loss"].item() == pytest.approx(exact, rel=1e-2)
    assert all(math.isfinite(each.grad.numpy().astype(float).sum()) for each in model.parameters())


@pytest.mark.parametrize(("device", "is_emulated"), [("gpu", True), ("npu-910", True), ("cpu", False)])
def test_every_form_names_the_model_and_says_whether_the_device_was_emulated(
    houses, device, is_emulated, tmp_path
):
    result = amp.tune(*houses, policy=amp.Policy(device))
    result.save(tmp_path / "policy.toml")
    result.save_html(tmp_path / "tuned.html")
    result.before.save_html(tmp_path / "diagnosed.html")
    for text in (str(result), str(result.before), *(path.read_text() for path in tmp_path.iterdir())):
        assert "HousePrices" in text and ("emulated on a CPU" in text) == is_emulated
    for document in (result.to_dict(), result.before.to_dict()):
        assert (document["model"], document["emulated"]) == ("HousePrices", is_emulated)


def test_a_report_explains_the_words_that_it_uses_and_no_others(houses, tmp_path):
    report = amp.diagnose(*houses, policy=amp.Policy("gpu"))
    report.save_html(tmp_path / "page.html")
    for text in (str(report), html.unescape(re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text()))):
        explained = text.partition("Words in this report")[2].partition("What to do next")[0]
        assert all(word in explained for word in ("O1", "matrix FLOPs", "loss scale", "linear@features"))
        assert "recipe" not in explained and "O2" not in explained


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("exp", "the op exp, wherever it runs"),
        ("*@head", "every op in the module head"),
        (
            "linear@block.[1267].wo",
            "the op linear in each module block.[1267].wo, where [1267] is 1, 2, 6 or 7",
        ),
        (
            "add@*layer.1[2-5]",
            "the op add in each module *layer.1[2-5], where 1[2-5] is 12 to 15 and * is any text",
        ),
    ],
)
def test_an_entry_is_put_into_words(entry, meaning):
    assert words.describe(entry) == meaning


def test_a_pattern_in_a_note_is_put_into_words_too(houses, tmp_path):
    report = amp.diagnose(*houses, policy=amp.Policy("gpu"))
    report.remarks.append("Serve it with custom_black_list=['*@block.[1267].wo', 'add@head'].")
    report.save_html(tmp_path / "page.html")
    for text in (str(report), (tmp_path / "page.html").read_text()):
        explained = text.partition("Words in this report")[2].partition("What to do next")[0]
        assert "every op in each module block.[1267].wo, where [1267] is 1, 2, 6 or 7" in explained
        assert "add@head" not in explained
