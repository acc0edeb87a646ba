"""The chance that a click converts within a window, learned while its outcome is still open."""
