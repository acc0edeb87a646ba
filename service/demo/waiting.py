"""As a program: `onnstream` with the same arguments, which loads at once but begins only when its input is closed."""

import gc
import runpy
import sys
from importlib import import_module

# torch is first, since meanwhile the demo's own process writes the bytecode of much of the rest.
_FOR_LEARNING = "torch", "onnstream.service.training.assembly"

if __name__ == "__main__":
    gc.disable()  # or it would walk torch's objects again and again, here and while the kernels compile
    for module in ("onnstream.service.cli", *(_FOR_LEARNING if sys.argv[1] == "learn" else ())):
        import_module(module)
    gc.freeze()
    gc.enable()
    sys.stdin.read()
    runpy.run_module("onnstream", run_name="__main__")
