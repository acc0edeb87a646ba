"""Scores from a snapshot."""
