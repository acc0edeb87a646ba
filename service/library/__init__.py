"""The doors from Python: `onnstream.Learner` and `onnstream.Scorer`."""
