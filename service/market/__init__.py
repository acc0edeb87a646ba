"""A bidder in the simulated market, which asks a real server what to show."""
