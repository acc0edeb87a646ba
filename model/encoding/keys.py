"""The 64-bit key of a value in a field. Every snapshot depends on this, so it can never change."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import xxhash

HASH = "xxh64(value, seed=xxh64(field))"

# A bucket is floor(2 ln |x|), which stays within ±1500, moved by these for zero and for negatives.
ZERO_BUCKET = 10_000
NEGATIVE_BUCKETS = 20_000
SCALED_BUCKET = 30_000  # the one embedding of a scaled field


def field_seed(name: str) -> int:
    return xxhash.xxh64_intdigest(name.encode())


def text_key(text: str, seed: int) -> int:
    return xxhash.xxh64_intdigest(text.encode(), seed)


def bucket_key(bucket: int, seed: int) -> int:
    return xxhash.xxh64_intdigest(bucket.to_bytes(8, "little", signed=True), seed)


def bucket_of(number: float, edges: Sequence[float]) -> int:
    if edges:
        return bisect_right(edges, number)
    if number == 0:
        return ZERO_BUCKET
    return math.floor(2 * math.log(abs(number))) + (NEGATIVE_BUCKETS if number < 0 else 0)
