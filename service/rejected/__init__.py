"""What `onnstream rejected` reads and prints."""
