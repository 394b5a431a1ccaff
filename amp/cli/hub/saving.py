"""`--save`: a 16-bit checkpoint, and the simplest way of loading it that agrees with fp32."""

from __future__ import annotations

import functools
import json
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from amp.cli.hub import destination, tasks, verifying, weights
from amp.cli.hub.loading import HubStep
from amp.cli.hub.reader import Batch
from amp.support.messages import first_line, printable
from amp.tuning.analysis.harm import percent
from amp.tuning.arguments import Progress
from amp.tuning.report.tuning import Tuning

POLICY_FILE = "amp_policy.toml"
_DECORATE = "amp.decorate(model, level='O2', dtype={dtype!r}, master_weight=False, excluded_layers={kept})"
_APPLY = "amp.apply(model, {policy!r})"


class Way(NamedTuple):
    """One way of loading the folder."""

    name: str
    calls: tuple[str, ...]  # of amp, on a model that was loaded in fp32. With none, it is loaded in 16 bits


_WAYS = (  # the first that passes is taken
    Way("without amp", ()),
    Way("under the policy, with 16-bit weights in memory", (_DECORATE, _APPLY)),
    Way("under the policy, with fp32 weights in memory", (_APPLY,)),
)


@dataclass(frozen=True)
class Saved:
    """What `--save` did. Print it for the verdict and the lines that load the model."""

    folder: Path
    rejected: dict[str, str] = field(default_factory=dict)  # the harm of each way that failed, by its name
    way: Way | None = None  # None if nothing was written
    lines: str = ""
    verdict: verifying.Verdict | None = None
    size: int = 0  # of the weights, in bytes
    fp32_size: int = 0
    location: str = ""  # where it was verified
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.way is not None

    def to_dict(self) -> dict[str, Any]:
        found = {"ok": self.ok, "folder": str(self.folder), "rejected": self.rejected, "notes": self.notes}
        if self.way is None or self.verdict is None:
            return found
        return found | {
            "needs_amp": bool(self.way.calls),
            "load": self.lines,
            "bytes": self.size,
            "fp32_bytes": self.fp32_size,
            "output_error": self.verdict.output_error,
            "top_token_agreement": self.verdict.top_token_agreement,
            "verified_on": self.location,
        }

    def __str__(self) -> str:
        folder = printable(self.folder)
        rejected = [f"Loaded {name}, it goes wrong: {harm}." for name, harm in self.rejected.items()]
        if self.way is None or self.verdict is None:
            cause = "no way of loading it agrees with fp32" if rejected else "no policy was verified"
            return "\n".join([f"{folder} was not written, since {cause}.", *rejected, *self.notes])
        figures = f"its output error is at most {percent(self.verdict.output_error)}"
        if self.verdict.top_token_agreement is not None:
            figures += f", and the top token agrees at {self.verdict.top_token_agreement:.1%}"
        size = f"{self.size / 1e6:,.1f} MB of weights, {self.size / self.fp32_size:.0%} of fp32's"
        return "\n".join(
            [
                f"Saved {folder}: {size}. It {'needs' if self.way.calls else 'does not need'} amp.",
                *rejected,
                f"Loaded {self.way.name}, by these lines and on {self.location}, {figures}:",
                f"\n{self.lines}",
                *(f"\n{note}" for note in self.notes),
            ]
        )


def _loaded_in(way: Way, dtype: str) -> str:
    return "float32" if way.calls else dtype


def _lines(way: Way, folder: Path, step: HubStep, dtype: str, kept: list[str]) -> str:
    """Return the code that loads the folder in this way, as `model`, and its tokenizer or processor."""
    source = repr(str(folder)) + "".join(f", {name}=True" for name, is_on in step.options.items() if is_on)
    medium, dtype_option = step.task.medium, f"dtype={_loaded_in(way, dtype)!r}"
    reader = "tokenizer" if medium is tasks.TEXT else "processor"
    return "\n".join(
        [
            *(["import amp"] if way.calls else []),
            "import transformers",
            f"{reader} = transformers.{medium.processor}.from_pretrained({source})",
            f"model = transformers.{step.task.loader}.from_pretrained({source}, {dtype_option})",
            *(call.format(dtype=dtype, kept=kept, policy=str(folder / POLICY_FILE)) for call in way.calls),
        ]
    )


def _notes(way: Way, step: HubStep, location: str) -> tuple[str, ...]:
    is_plain, reads_floats = not way.calls, step.task.medium is not tasks.TEXT
    slow = "On a CPU, PyTorch's own 16-bit kernels can be many times slower than fp32's, so time it there."
    notes = {
        "Cast its inputs too: processor(...).to(model.dtype).": is_plain and reads_floats,
        "SentenceTransformer loads the folder too, and adds the pooling.": step.sentence_files.pools,
        "With no amp and no dtype, it is loaded in fp32, and computes in that.": not is_plain,
        slow: is_plain and location == "cpu",
    }
    return tuple(note for note, applies in notes.items() if applies)


def _record(draft: Path, lines: str) -> None:
    """Keep the lines with the model, as a comment in its policy file."""
    with open(draft / POLICY_FILE, "a", encoding="utf-8") as file:
        file.write(f"\n# This folder was verified as these lines load it:\n{textwrap.indent(lines, '# ')}\n")


def _write(draft: Path, model: Any, step: HubStep, tuning: Tuning, kept: list[str]) -> None:
    state = weights.state_for_serving(model, kept, tuning.policy)
    # What the source lacks is random here, and must not pass for trained weights.
    model.save_pretrained(draft, state_dict={name: state[name] for name in state if name not in step.missing})
    processor = getattr(
        transformers, step.task.medium.processor
    )  # afresh: the step's has its padding changed
    processor.from_pretrained(step.source, **step.options).save_pretrained(draft)
    step.sentence_files.copy_to(draft)
    tuning.save(draft / POLICY_FILE)


def _set_default_dtype(draft: Path, dtype: str) -> None:
    """Set what a loader takes when it is given no dtype, so that none runs in 16 bits unless that passed."""
    config = json.loads((path := draft / "config.json").read_text("utf-8"))
    path.write_text(json.dumps(config | {"dtype": dtype}, indent=2) + "\n", "utf-8")


def _try(
    way: Way, lines: str, original: tuple[Any, HubStep, list[Batch]], tuning: Tuning, tolerance: float | None
) -> verifying.Verdict:
    """Run the lines, and judge the model that they load."""
    model, step, _ = original
    names: dict[str, Any] = {}

    def serve(batch: Batch) -> Any:
        served = names["model"]
        floats = {
            key: x.to(served.dtype) for key, x in batch.items() if x.is_floating_point() and not way.calls
        }
        return step(served, batch | floats)

    try:
        exec(lines, names)
        names["model"].to(model.device)
        return verifying.judge(serve, original, tuning.policy.dtype, tolerance)
    except RuntimeError as error:  # PyTorch lacks a 16-bit kernel, or the model mixes dtypes
        return verifying.Verdict(f"it raises {type(error).__name__}: {first_line(error, 200)}")


def save(
    folder: Path,
    model: Any,
    step: HubStep,
    batches: list[Batch],
    tuning: Tuning,
    tolerance: float | None,
    progress: Progress,
) -> Saved:
    if not tuning.ok:
        return Saved(folder)
    dtype, location, rejected = tuning.policy.dtype.name, str(model.device), dict[str, str]()
    progress("writing the model", 0, len(_WAYS))
    kept = weights.kept_modules(model, functools.partial(step, model, batches[0]), tuning.policy)
    with destination.draft_of(folder) as draft:
        _write(draft, model, step, tuning, kept)
        for done, way in enumerate(_WAYS):
            progress(f"loading it {way.name}", done, len(_WAYS))
            _set_default_dtype(draft, _loaded_in(way, dtype))
            verdict = _try(
                way, _lines(way, draft, step, dtype, kept), (model, step, batches), tuning, tolerance
            )
            if verdict.harm:
                rejected[way.name] = verdict.harm
                continue
            size = sum(each.stat().st_size for each in draft.glob("*.safetensors"))
            _record(draft, _lines(way, Path(folder.name), step, dtype, kept))
            destination.publish(draft, folder)
            lines, sizes = _lines(way, folder, step, dtype, kept), (size, model.get_memory_footprint())
            return Saved(folder, rejected, way, lines, verdict, *sizes, location, _notes(way, step, location))
    way_out = "Try the other --dtype, or serve the original under the policy that -o writes."
    if step.missing:
        way_out += " Weights that the source lacks are drawn anew at each load, so train those first."
    return Saved(folder, rejected, notes=(way_out,))
