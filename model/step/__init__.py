"""One update, on a device."""
