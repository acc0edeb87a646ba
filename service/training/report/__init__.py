"""The page about a run of `train`. `page.py` lists its sections."""
