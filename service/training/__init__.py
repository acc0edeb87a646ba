"""Learning from files, and what `train` and `compare` make of it."""
