"""`hf:NAME` on models that transcribe."""

import json

import numpy as np
import pytest
from hub_folders import LETTERS, SPEECH, run, save, torch, transformers

from amp.cli import hub

soundfile = pytest.importorskip("soundfile")


def tone(seconds, rate):
    return 0.25 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)


@pytest.fixture
def audio(tmp_path):
    (folder := tmp_path / "my audio" / "day 1").mkdir(parents=True)
    soundfile.write(folder / "a.WAV", np.stack([2 * tone(1.5, 44_100), 0 * tone(1.5, 44_100)], 1), 44_100)
    soundfile.write(folder / "b.flac", tone(0.01, 8_000), 8_000)
    soundfile.write(folder / "c.mp3", tone(1, 22_050), 22_050)
    (folder / "a.txt").write_text("Hi, Al\n")
    (folder / "._a.wav").write_text("no sound")
    return folder.parent


def load(architecture, tmp_path, **options):
    return hub.load(save(architecture, tmp_path / "model").removeprefix("hf:"), hub.HubOptions(**options))


def test_recordings_become_mono_at_the_models_rate(tmp_path, audio):
    _, _, (batch,), _ = load("Wav2Vec2ForCTC", tmp_path, audio=audio, inference=True)
    expected = tone(1.5, 16_000)
    assert batch["input_values"].shape == (3, 24_000)
    assert np.abs(batch["input_values"][0].numpy() - expected / expected.std())[100:-100].max() < 1e-3


def test_a_transcript_beside_a_recording_is_trained_on(tmp_path, audio):
    _, _, (batch,), _ = load("Wav2Vec2ForCTC", tmp_path, audio=audio)
    assert "".join(LETTERS[each] for each in batch["labels"][0] if each >= 0) == "HI|AL"
    _, step, (batch,), _ = load("WhisperForConditionalGeneration", tmp_path / "other", audio=audio)
    labels = batch["labels"][0]
    assert step.reader.processor.decode(labels[labels >= 0]).endswith(" Hi, Al<|endoftext|>")


def test_a_long_recording_is_cut_and_loses_its_transcript(tmp_path):
    soundfile.write(tmp_path / "long.wav", tone(31, 8_000), 8_000)
    (tmp_path / "long.txt").write_text("all of it")
    with pytest.warns(UserWarning, match="first 30 seconds"):
        _, _, (batch,), _ = load("Wav2Vec2ForCTC", tmp_path, audio=tmp_path)
    assert batch["input_values"].shape == (1, 480_000) and batch["labels"].shape != (1, len("all of it"))


@pytest.mark.parametrize("architecture", SPEECH)
def test_only_synthesised_samples_come_with_a_warning(tmp_path, audio, architecture):
    name = save(architecture, tmp_path / "model")
    code, _, err = run("diagnose", name, "--inference")
    assert code == 0 and "Real recordings are a better test" in err
    code, _, err = run("diagnose", name, "--audio", audio)
    assert code == 0 and "Real recordings" not in err


@pytest.mark.parametrize("fault", ["no sound", "empty"])
def test_a_bad_recording_is_named(tmp_path, audio, fault):
    soundfile.write(audio / "bad.wav", np.zeros(0), 16_000)
    if fault == "no sound":
        (audio / "bad.wav").write_text(fault)
    code, _, err = run("diagnose", save("Wav2Vec2ForCTC", tmp_path / "model"), "--audio", audio)
    assert code == 2 and "bad.wav" in err and "remove it" in err


def test_an_overflow_in_the_encoder_is_found_and_cured(tmp_path):
    name = save("WhisperForConditionalGeneration", tmp_path)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path)
    model.model.encoder.layers[0].fc2.weight.data *= 1e7
    model.save_pretrained(tmp_path)
    assert run("diagnose", name, "--inference")[0] == 1
    code, out, _ = run("tune", name, "--inference", "--json")
    assert code == 0 and {each.rpartition(".")[2] for each in json.loads(out)["reasons"]} == {"fc2"}


@pytest.mark.download
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_a_pretrained_model_is_judged_on_what_it_hears_in_the_built_in_voice(name):
    with pytest.warns(UserWarning, match="synthesised|random values"):
        model, step, (batch,), _ = hub.load(name, hub.HubOptions(inference=True))
    with torch.no_grad():
        (heard,) = step(model, {key: value[:1] for key, value in batch.items()})["transcript"]
    assert heard.strip().lower().startswith("we were away all")
