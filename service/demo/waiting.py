"""As a program: `onnstream` with the same arguments, which loads at once but begins only when its input is closed."""

import gc
import sys
from importlib import import_module

if __name__ == "__main__":
    gc.disable()  # or it would walk torch's objects again and again, here and while the kernels compile
    from onnstream.service.cli import main

    if sys.argv[1] == "learn":
        import_module("torch")  # first, while the demo's own process writes the bytecode of the rest
        import_module("onnstream.service.training.assembly")
    gc.freeze()
    gc.enable()
    sys.stdin.read()
    main()
