"""What an operator asks of servers and learners, each as a small file in the store."""

from typing import ClassVar

from msgspec import Struct


class Order(Struct, frozen=True):
    file: ClassVar[str]
    remedy: ClassVar[str]  # for a damaged one

    @classmethod
    def naming_nothing(cls, version: int) -> str:
        return f"{cls.file} names snapshot {version}, which the store does not have. {cls.remedy}"


class Pin(Order, frozen=True):
    """Serve this version, whatever is published later."""

    file = "pin.json"
    remedy = "Run `onnstream snapshots pin N` again, or `onnstream snapshots unpin`"
    version: int


class Accepted(Struct, frozen=True):
    """The warnings that stood when an open breaker was accepted. They are real until so many events are read again."""

    warnings: tuple[tuple[str, str | None], ...]  # each one's kind and field
    until: int


class Rewind(Order, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Start from this checkpoint. The learner removes the order once it has."""

    file = "rewind.json"
    remedy = "Run `onnstream rewind` again, or delete the file to withdraw the order"
    version: int
    spans: tuple[tuple[float, float], ...] = ()  # learn no event from the first time of one until the second
    accepted: Accepted | None = None  # from `accept`. A running learner carries such a rewind out at once

    def __post_init__(self) -> None:
        if any(first >= last for first, last in self.spans):
            raise ValueError("a span to skip ends before it starts")


class Accept(Order, frozen=True):
    """These changes are real. It names them as `Suspicions` does, so that it can't excuse a later one."""

    file = "accept.json"
    remedy = "It accepts nothing. Run `onnstream accept` again, or delete the file"
    opened_at: int | None
    warnings: tuple[int, ...] = ()
    shedding_since: int | None = None
    doubted_since: int | None = None
