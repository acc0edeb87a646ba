"""The architectures, as the papers give them."""
