"""Which ID has which row, the rows, and a step's plan."""
