"""Gives what formats 1 and 2 stored the shape of today's, as it is opened. No other code knows of those formats.

A part that they lacked is left out, and starts anew. Nothing here changes the store, or imports what learns.
"""
