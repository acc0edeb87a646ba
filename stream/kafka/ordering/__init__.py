"""Puts the partitions' events in one order, by time."""
