"""What a model's choices would have earned, estimated from a log of other choices."""
