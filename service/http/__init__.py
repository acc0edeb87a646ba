"""The HTTP server: a supervisor that follows the store, and workers that answer requests."""
