"""What a command asks of a script's processes. It reaches all of them through the environment."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

_VARIABLE = "AMP_SCRIPT"


class Request(NamedTuple):
    """It is plain data, and reading it imports nothing else of amp."""

    policy: dict[str, Any]  # the arguments of `Policy`
    keeps_dtype: bool  # whether each region's own dtype takes the place of the policy's
    keeps_level: bool  # the same for its level, if it names one
    casts_modules: bool = False  # whether a call of a model outside any region becomes one
    watch: bool = False
    cure_file: str | None = None  # where to save the policy; None cures nothing
    command: str = ""  # the script with its arguments, as a shell takes them
    process: int = 0  # the id of the script's first process
    scratch: str = ""  # a path through which the processes talk
    first_step: int | None = None  # to capture; None lets the script run to its end
    inference: bool | None = None  # None leaves it to whether the script trains

    def environment(self) -> dict[str, str]:
        """Return this process's environment, with what makes each Python in it follow the request."""
        path = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
        own = {_VARIABLE: json.dumps(self._asdict()), f"{_VARIABLE}_PREFIX": sys.prefix}
        return {**os.environ, **own, "PYTHONPATH": os.pathsep.join(filter(None, path))}

    @staticmethod
    def received() -> Request:
        return Request(**json.loads(os.environ[_VARIABLE]))
