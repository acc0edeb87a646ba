"""Timing with its spread, and the tables that every benchmark prints."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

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


def rate_of(
    work: Callable[[Piece], object], pieces: Iterator[Piece], events: int, seconds: float, repeats: int = 5
) -> Rate:
    """`work` takes one piece of so many events. A first repeat, which warms it up, is not counted."""
    rates = []
    for _ in range(repeats + 1):
        started, done = time.perf_counter(), 0
        while done < 2 or time.perf_counter() - started < seconds:
            work(next(pieces))
            done += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        rates.append(done * events / (time.perf_counter() - started))
    return Rate(rates[1:])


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
