"""Timing with its spread, and the tables that every benchmark prints."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch

Piece = TypeVar("Piece")


class Rate(NamedTuple):
    """Events a second, in each repeat."""

    repeats: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.repeats)

    def __str__(self) -> str:
        return f"{self.median:,.0f} ({min(self.repeats):,.0f} to {max(self.repeats):,.0f})"


class Work(NamedTuple, Generic[Piece]):
    run: Callable[[Piece], object]
    pieces: Iterator[Piece]
    events: int  # in each piece


def _one_repeat(work: Work, seconds: float) -> float:
    started, done = time.perf_counter(), 0
    while done < 2 or time.perf_counter() - started < seconds:
        work.run(next(work.pieces))
        done += 1
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return done * work.events / (time.perf_counter() - started)


def rates_of(works: dict[str, Work], seconds: float, repeats: int = 5) -> dict[str, Rate]:
    """They take turns, so that a change in the machine's pace falls on all. A first turn only warms them up."""
    _, *turns = ({name: _one_repeat(work, seconds) for name, work in works.items()} for _ in range(repeats + 1))
    return {name: Rate([turn[name] for turn in turns]) for name in works}


def rate_of(work: Work, seconds: float) -> Rate:
    return rates_of({"": work}, seconds)[""]


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_initialized() else ""
    return f"{names[0] if names else platform.processor()}, {len(names)} cores{card}; torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
