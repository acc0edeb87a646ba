"""`export`: writes the served model as an ONNX file, once or as the store moves on."""
