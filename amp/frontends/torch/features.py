"""The parts of amp that a PyTorch release can lack something for. Each is refused alone, when it is used."""

from __future__ import annotations

import pkgutil
import types
from typing import Any, NoReturn

import torch

TESTED_WITH = ("2.9", "2.13", "2.14", "2.16")


class MissingFeatureError(ImportError):
    """This release of PyTorch lacks something that a feature of amp needs."""


class _MissingName(type):
    """A class that stands in for a missing name, and raises when it is called, read or tested against."""

    message: str

    def refuse(cls, *_: object, **__: object) -> NoReturn:
        raise MissingFeatureError(cls.message)

    __call__ = __instancecheck__ = __contains__ = refuse

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # which Python and Dynamo ask of every class
            raise AttributeError(name)
        cls.refuse()


class Feature:
    """Something that amp does, with the names of PyTorch that it depends on."""

    def __init__(self, title: str, way_out: str = "") -> None:
        self.title = title
        self.way_out = way_out
        self.names: list[str] = []
        self.missing: Any = None  # the stand-in for a name that this PyTorch lacks, if there is one

    def find(self, name: str) -> Any:
        """Return the object called "module:attribute", or else a stand-in that raises when it is used."""
        self.names.append(name)
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            message = (
                f"{self.title} needs {name.replace(':', '.')}, which PyTorch {torch.__version__} does not "
                f"have. {self.way_out or 'Upgrade amp'}, or install another PyTorch: amp was tested with "
                f"{', '.join(TESTED_WITH)}"
            )
            self.missing = _MissingName("Missing", (), {"message": message})
            return self.missing

    def find_patchable(self, module: str, attribute: str) -> tuple[Any, str]:
        """Return the owner and the name of an attribute to patch. A missing one gets an owner of no use."""
        found = self.find(f"{module}:{attribute}")
        if isinstance(found, _MissingName):
            return types.SimpleNamespace(**{attribute: found}), attribute
        return pkgutil.resolve_name(module), attribute

    def require(self) -> None:
        """Raise if this PyTorch lacks any of the feature's names."""
        if self.missing is not None:
            self.missing.refuse()


INTERCEPTION = Feature("Casting or observing PyTorch's ops")
CHECKPOINTS = Feature("A checkpoint with use_reentrant=False under amp", "Pass use_reentrant=True")
KERNELS = Feature("Running amp's CPU kernels on tensors", "Set AMP_TORCH_KERNELS=0")
OBSERVERS = Feature("Following PyTorch's ops for diagnose, tune, watch or a saturating device")
SCALER = Feature("The loss scaler on PyTorch's tensors")
WEIGHTS = Feature("Changing how PyTorch's weights are stored")
WIDE_GRADIENTS = Feature(
    "An fp32 gradient for a 16-bit weight, as with master_grad=True,",
    "Keep master weights in fp32",
)
ONNX = Feature("Exporting a PyTorch model to ONNX")
SCRIPTS = Feature("Following an unedited script", "Use amp.auto_cast and amp.diagnose in the script")
WEIGHT_CASTS = Feature("Casting a weight once in a block")  # never refused: each use then casts
NATIVE_PRODUCTS = Feature("A recipe on a GPU's own 8-bit products", "Leave the recipe out")
COMPILER = Feature("torch.compile under amp", "Leave torch.compile out")
