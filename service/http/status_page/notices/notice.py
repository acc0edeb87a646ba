"""A notice and its steps. In their words, `backticks` mark a name or a setting."""

from typing import Literal

from msgspec import Struct

Tone = Literal["waiting", "good", "caution", "bad"]
Case = Literal["Check", "If it is a fault", "If the change is real", "Next"]
CHECK: Case = "Check"
FAULT: Case = "If it is a fault"
REAL: Case = "If the change is real"
NEXT: Case = "Next"

STALE_SECONDS = 300  # as in the alert rules


class NextStep(Struct, frozen=True):
    case: Case
    text: str
    command: str | None = None  # whole, so that it runs as it is


class Notice(Struct, frozen=True):
    kind: str
    tone: Tone
    text: str  # it holds no figure that changes, so that a reader can select it
    steps: list[NextStep]
    detail: str | None = None  # what may change while the notice stands, such as fields and values
