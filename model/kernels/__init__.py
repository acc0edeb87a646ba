"""Compiled loops over arrays. They know no settings, and each has a plain twin."""
