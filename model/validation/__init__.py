"""Progressive metrics."""
