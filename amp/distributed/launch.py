"""`python -m amp.distributed.launch`, Paddle's spelling of `python -m amp launch`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "launch")
    runpy.run_module("amp", run_name="__main__")
