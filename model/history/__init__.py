"""Fading counts of showings and clicks, for the values and combinations that `[features] history` names."""
