"""`hf:NAME` on models from sentence-transformers."""

import json

import numpy as np
import pytest
from hub_folders import MODELS, add_sentence_files, run, save, torch, transformers
from safetensors.numpy import save_file
from scipy.special import log_softmax

from amp.cli import hub

TEXTS = ("the a to and on", "of is", "in it for")
MEAN = {"pooling_mode_mean_tokens": True}


def states_of(folder, texts):
    """Return each text's hidden states, from a pass of its own with no padding."""
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    passes = (model(torch.tensor([tokenizer.encode(each)])) for each in texts)
    return [each.last_hidden_state[0].detach().numpy() for each in passes]


def judged(folder, texts=TEXTS, inference=True):
    model, step, (batch,), _ = hub.load(str(folder), hub.HubOptions(inference, texts))
    with torch.no_grad():
        return step(model.eval(), batch)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        (MEAN, lambda x: x.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode_max_tokens": True, **MEAN}, lambda x: np.r_[x.max(0), x.mean(0)]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        (
            {"pooling_mode": ["weightedmean", "cls"]},
            lambda x: np.r_[np.average(x, 0, range(1, len(x) + 1)), x[0]],
        ),
    ],
)
def test_embeddings_are_pooled_as_the_files_say(tmp_path, settings, pool):
    save("BertModel", tmp_path)
    add_sentence_files(tmp_path, Pooling=settings)
    expected = [pool(each) for each in states_of(tmp_path, TEXTS)]
    np.testing.assert_allclose(judged(tmp_path)["embeddings"], expected, atol=1e-5)


def test_a_dense_layer_and_the_norm_follow_the_pooling(tmp_path):
    save("BertModel", tmp_path)
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    add_sentence_files(tmp_path, Pooling=MEAN, Dense=dense, Normalize=None)
    weight, bias = (np.random.default_rng(0).normal(0, 0.2, size).astype("f4") for size in ((8, 32), 8))
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense" / "model.safetensors")
    pooled = np.array([each.mean(0) for each in states_of(tmp_path, TEXTS)])
    np.testing.assert_allclose(
        judged(tmp_path)["embeddings"], unit(np.tanh(pooled @ weight.T + bias)), atol=1e-5
    )


def test_texts_are_cut_where_the_files_say(tmp_path):
    save("BertModel", tmp_path)
    add_sentence_files(tmp_path, Pooling=MEAN)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 3}')
    (expected,) = states_of(tmp_path, ["the a"])
    np.testing.assert_allclose(judged(tmp_path)["embeddings"][0], expected.mean(0), atol=1e-5)


def test_training_contrasts_the_pairs_of_a_batch(tmp_path):
    save("BertModel", tmp_path)
    add_sentence_files(tmp_path, Pooling=MEAN)
    sides = states_of(tmp_path, ["the a to", "of is"]), states_of(tmp_path, ["on", "in it"])
    first, second = (unit(np.array([each.mean(0) for each in side])) for side in sides)
    expected = -np.diag(log_softmax(20 * first @ second.T, 1)).mean()
    assert judged(tmp_path, ("the a to\ton", "of is in it"), False).item() == pytest.approx(expected, 1e-4)
    assert judged(tmp_path, ("the",), False) > 0


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("architecture", ["BertModel", "T5EncoderModel"])
def test_an_embedding_model_gets_no_random_head(tmp_path, monkeypatch, architecture, inference):
    monkeypatch.setitem(
        MODELS, "T5EncoderModel", transformers.T5Config(**MODELS["T5ForConditionalGeneration"].to_dict())
    )
    name = save(architecture, tmp_path)
    add_sentence_files(tmp_path, Pooling=MEAN, Normalize=None)
    code, out, err = run("diagnose", name, "--json", *["--inference"] * inference)
    assert code == 0 and "random values" not in err, out + err
    assert 0 < json.loads(out)["reports"][0]["output_error" if inference else "gradient_error"] < 0.01


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({"Pooling": MEAN, "LSTM": None}, "does not know its LSTM module"),
        ({"Pooling": None}, "has no config.json"),
        ({"Pooling": {"pooling_mode": "median"}}, "a mode that amp does not know"),
        ({"Pooling": MEAN, "Dense": {"bias": True}}, "with safetensors weights"),
    ],
)
def test_a_stage_that_cannot_be_computed_is_not_left_out(tmp_path, stages, cause):
    name = save("BertModel", tmp_path)
    add_sentence_files(tmp_path, **stages)
    code, _, err = run("diagnose", name)
    assert code == 2 and cause in err and "FILL IN" in err


@pytest.mark.download
def test_minilm_gives_the_embeddings_of_its_model_card():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = unit(np.array([each.mean(0) for each in states_of(name, TEXTS)]))
    np.testing.assert_allclose(judged(name)["embeddings"], expected, atol=1e-5)
