"""Clicks that wait for their conversions, and what they teach as time passes."""
