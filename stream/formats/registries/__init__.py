"""Asks a registry for the schema that a message names."""
