"""What keeps bad traffic out of the model, and a bad model out of service."""
