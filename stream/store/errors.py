"""The ways in which a store fails, which call for different answers."""

from onnstream.model.errors import Failure


class Damaged(Failure):
    """A file is missing, cut off or altered. Another snapshot may be whole."""


class NewerFormat(Damaged):
    """A later release wrote it."""


class DamagedOrder(Failure):
    """An operator's order is there, but what it asks is not known. Nothing may go on as if there were none."""


class Unreachable(Failure):
    """The store did not answer, or refused. The same call may work later."""


class Undeletable(Unreachable):
    """A file that should be gone is still there."""


class SecondLearner(Failure):
    """Another learner writes to this store."""
