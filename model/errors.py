"""Errors whose message is one line for the user: what was wrong, where, and what to do."""


class Failure(Exception):
    """The work could not be done. Commands exit with status 1."""


class ConfigError(Failure):
    """The call or the configuration is wrong. Commands exit with status 2."""


class FrameError(Failure, ValueError):
    """A frame that was given from Python cannot be read. Nothing of it has been learned."""
