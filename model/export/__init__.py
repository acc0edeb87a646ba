"""A served model as an ONNX graph, for scoring inside a bidder. It needs the extra `onnx`."""
