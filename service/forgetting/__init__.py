"""`forget`: reads the values, gives each model its order, and carries that out where no learner does."""
