"""What a saved model says of itself, and fitting it to new fields."""
