"""`export`: writes the served model as an ONNX file, once or as the store moves on."""

import os

# Otherwise ONNX Runtime reports its use to Microsoft, from the moment that it is loaded.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
