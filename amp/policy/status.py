"""The status flag of a device that saturates, where no value shows that an overflow happened."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import NamedTuple

from amp.policy.profile_files import Profile
from amp.support.blocks import Block, Undos
from amp.support.messages import place
from amp.support.warnings import OverflowWarning, warn_once


class FoundInf:
    """A scaler's record of overflow in backward. It stays set until the scaler's `update()`."""

    def __init__(self) -> None:
        self.overflowed = False


Latch = FoundInf  # the name in the pickled scalers of earlier releases


class Register(NamedTuple):
    """The status register of a real device that saturates."""

    device: str  # the name of its profile
    take: Callable[[], bool]  # waits for the device, and reads and clears the register


class StatusFlag:
    """The flag of one run: an outermost `auto_cast` block and the backward passes through it."""

    def __init__(self) -> None:
        self.raised = False
        self.profile: Profile | None = None  # the one that the block named
        self.register: Register | None = None
        self._was_read = False

    def read(self) -> bool:
        """Return whether an op overflowed. The answer stands until the run's next op, which starts afresh."""
        if self.register is not None and self.register.take():
            self._note(True)
        self._was_read = True
        return self.raised

    def _note(self, overflowed: bool) -> None:
        self.raised = overflowed or (self.raised and not self._was_read)
        self._was_read = False

    def end_forward(self) -> None:
        """Record what the register has caught so far as the forward pass's. It does not tell of which op."""
        if self.register is not None and self.register.take():
            self.after_forward(True, None, None, self.register.device)

    def end_backward(self, found_inf: FoundInf) -> None:
        """Record what the register has caught so far as that of a scaler's backward pass."""
        if self.register is not None and self.register.take():
            self.after_backward(True, [found_inf])

    def after_forward(self, overflowed: bool, op: str | None, module: str | None, device: str) -> None:
        """Record a forward op. An overflow goes to the listening scalers, or else becomes a warning."""
        self._note(overflowed)
        if not overflowed:
            return
        if found_infs := _listeners():
            for found_inf in found_infs:
                found_inf.overflowed = True
            return
        warn_once(
            f"{'an op' if op is None else place(op, module)} overflowed in the forward pass, and {device} "
            "saturated the result. No loss scale cures that: put the op on custom_black_list, or run "
            "amp.diagnose",
            OverflowWarning,
            key=f"overflow in {op}",
        )

    def after_backward(self, overflowed: bool, found_infs: Iterable[FoundInf]) -> None:
        """Record a backward op. An overflow goes to `found_infs`, one for each scaled loss of this pass."""
        self._note(overflowed)
        if overflowed:
            for found_inf in found_infs:
                found_inf.overflowed = True


# Outlives its `with` block, so that `check_finite` can read it afterwards.
latest: ContextVar[StatusFlag | None] = ContextVar("amp_status", default=None)
# Held weakly: a scaler that is dropped, or has moved on to its next step, stops listening.
_listening: ContextVar[tuple[weakref.ref[FoundInf], ...]] = ContextVar("amp_found_infs", default=())


def set_aside() -> Block:
    """Return a block for a trial run, whose overflows no earlier scaler sees and whose flag is forgotten."""

    def begin(undos: Undos) -> None:
        undos.assign(latest, latest.get())
        undos.assign(_listening, ())

    return Block(begin)


def _listeners() -> list[FoundInf]:
    return [found_inf for reference in _listening.get() if (found_inf := reference()) is not None]


def listening() -> tuple[weakref.ref[FoundInf], ...]:
    """Return the `FoundInf` of each scaler that has scaled a hand-written gradient since its `update()`."""
    return _listening.get()


def listen(found_inf: FoundInf) -> None:
    """Count every later overflow in this context as backward: hand-written gradients have no tape to tell."""
    _listening.set(tuple(weakref.ref(each) for each in {*_listeners(), found_inf}))
