"""A first configuration, drafted from a sample of events."""
