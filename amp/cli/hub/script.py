"""The script that a refusal offers, for a model that amp has no samples for."""

from __future__ import annotations

from typing import Any

import transformers

from amp.cli.hub.request import HubOptions
from amp.cli.hub.tasks import architecture_of

_SOUND = "audio=[waveform], sampling_rate=16000"
_EXAMPLES = {  # by the model's main input
    "input_ids": "text=['A real sample.']",
    "pixel_values": "images=[transformers.image_utils.load_image('photo.jpg')]",
    "input_values": _SOUND,
    "input_features": _SOUND,
}
_OFFER = """\
Save this as model.py, fill in the one line marked FILL IN, and run `amp diagnose model.py:build{option}`:

import transformers

def build():
    name = {source!r}
    model = transformers.{loader}.from_pretrained(name, dtype='float32'{trust}){mode}
    # A batch holds the model's keyword arguments{labels}, as in
    # {example}
    batch = None  # FILL IN
    assert batch is not None, 'fill in the line above, which is marked FILL IN'
    return model, lambda model, batch: model(**batch){loss}, [batch]"""


def offer(source: str, config: Any, request: HubOptions) -> str:
    """Return the script, after a line on what to do with it."""
    own = getattr(transformers, architecture_of(config), None)
    remote = (each for each in getattr(config, "auto_map", ()) if each.startswith("AutoModel"))
    trust, trains = ", trust_remote_code=True" * request.trust_remote_code, not request.inference
    sample = _EXAMPLES.get(getattr(own, "main_input_name", ""), _EXAMPLES["input_ids"])
    inputs = f"transformers.AutoProcessor.from_pretrained(name{trust})({sample}, return_tensors='pt')"
    return _OFFER.format(
        option=" --inference" * request.inference,
        source=source,
        loader=own.__name__ if own else next(remote, "AutoModel"),
        trust=trust,
        mode=".train()" * trains,
        labels=", with the labels that its loss needs" * trains,
        example=f"dict({inputs}{', labels=labels' * trains})",
        loss=".loss" * trains,
    )
