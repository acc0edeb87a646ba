"""The whole loop on one machine, on simulated traffic."""
