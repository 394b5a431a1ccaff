"""Architectures that are known to train in 16 bits are healthy."""

import pytest

import amp

pytest.importorskip("torch")
architectures = pytest.importorskip("architectures")
QUICK = ("MixtralForCausalLM", "Wav2Vec2ForCTC", "DeformableDetrForObjectDetection")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in architectures.ARCHITECTURES
    ],
)
def test_an_architecture_is_healthy(name, dtype):
    model, batch = architectures.build(name)
    report = amp.diagnose(
        model, lambda model, batch: model(**batch).loss, [batch], policy=amp.Policy("gpu", dtype)
    )
    assert report.ok, report
