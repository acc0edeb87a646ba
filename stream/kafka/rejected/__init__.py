"""Keeps the places of rejected messages, and reads them again."""
