"""What an operator asks of servers and learners, each as a small file in the store."""

from typing import ClassVar

from msgspec import Struct


class Order(Struct, frozen=True):
    file: ClassVar[str]


class Pin(Order, frozen=True):
    """Serve this version, whatever is published later."""

    file = "pin.json"
    version: int


class Rewind(Order, frozen=True):
    """Start from this checkpoint. The learner removes the order once it has."""

    file = "rewind.json"
    version: int
    skip: tuple[float, float] | None = None  # learn no event from the first time until the second


class Accept(Order, frozen=True):
    """The change that tripped the breaker is real. It names the trip, so that it can't close a later one."""

    file = "accept.json"
    opened_at: int
