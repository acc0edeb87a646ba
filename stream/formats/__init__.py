"""A message's bytes to cells, with a module for each format."""
