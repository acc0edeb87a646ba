"""Which compiled code a processor can run, besides that made for its very model."""

from typing import NamedTuple

_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
# The levels of x86-64 that have AVX-512 and AVX2, each with all the features that its name stands for.
_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3}


class Processor(NamedTuple):
    """As Numba describes the one that it compiles for."""

    triple: str
    name: str
    features: str

    def levels(self) -> list["Processor"]:
        """Those of its architecture, the widest first."""
        is_x86 = self.triple.startswith("x86_64")
        return [Processor(self.triple, *level) for level in _LEVELS.items()] if is_x86 else []

    def runs(self, other: "Processor") -> bool:
        return set(other.features.split(",")) <= set(self.features.split(","))
