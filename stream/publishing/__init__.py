"""When to save, what is held back, and resuming."""
