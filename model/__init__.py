"""Features in, probability out, and how that learns."""
