"""Where events come from and where snapshots go."""
