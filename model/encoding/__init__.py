"""Raw values to keys."""
