"""Keeps the model that a store has in service loaded, whatever happens to the store. Knows nothing of HTTP."""
