"""Protobuf, by the protobuf library."""
