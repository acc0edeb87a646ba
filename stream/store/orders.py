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
    # Learn no event from the first time of a span until the second. Format 1 has at most one span, as `skip`.
    skip: tuple[float, float] | None = None
    more_skips: tuple[tuple[float, float], ...] = ()

    @property
    def spans(self) -> list[tuple[float, float]]:
        return [self.skip, *self.more_skips] if self.skip else []


class Accept(Order, frozen=True):
    """These changes are real. It names them as `Suspicions` does, so that it can't excuse a later one."""

    file = "accept.json"
    opened_at: int | None
    gate_shut_at: int | None = None
    warnings: tuple[int, ...] = ()
