"""A class that the pickled scalers of earlier releases name. `LossScaler.__setstate__` reads its fields."""

from amp.policy.status import FoundInf


class Ledger:
    factor: float | None
    settled: bool
    latch: FoundInf
