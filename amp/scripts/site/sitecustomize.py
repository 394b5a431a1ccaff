"""Python imports this as it starts, in a script's process and in each that the script starts.

`amp run` puts this folder on PYTHONPATH. So the script runs under `python` itself, with no runner in between.
"""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    if os.environ.get("AMP_SCRIPT_PREFIX") == sys.prefix:  # another environment's Python may lack amp
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(folder))))
        try:
            importlib.import_module("amp")  # now, before the script's folder can hide it
        finally:
            del sys.path[0]
        importlib.import_module("amp.scripts.startup").start()
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this file hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_start()
