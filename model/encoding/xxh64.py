"""XXH64 inside compiled code, where the xxhash library can't be called. A test holds the two equal."""

import numpy as np
from numba import uint64

from onnstream.model.encoding.memory import byte_at, half_word_at, word_at
from onnstream.model.kernels.compiling import inlined_part, part

P1, P2, P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
P4, P5 = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5)
Word = np.uint64


@part
def _rotate(word: Word, bits: Word) -> Word:
    return (word << bits) | (word >> (uint64(64) - bits))


@part
def _round(lane: Word, word: Word) -> Word:
    return _rotate(lane + word * P2, uint64(31)) * P1


@part
def _absorb(digest: Word, word: Word) -> Word:
    return _rotate(digest ^ _round(uint64(0), word), uint64(27)) * P1 + P4


@part
def _avalanche(digest: Word) -> Word:
    digest = (digest ^ (digest >> uint64(33))) * P2
    digest = (digest ^ (digest >> uint64(29))) * P3
    return digest ^ (digest >> uint64(32))


@part
def _stripes(at: int, end: int, seed: Word) -> Word:
    a, b, c, d = seed + P1 + P2, seed + P2, seed, seed - P1
    while at + 32 <= end:
        a, b = _round(a, word_at(at)), _round(b, word_at(at + 8))
        c, d = _round(c, word_at(at + 16)), _round(d, word_at(at + 24))
        at += 32
    digest = _rotate(a, uint64(1)) + _rotate(b, uint64(7)) + _rotate(c, uint64(12)) + _rotate(d, uint64(18))
    for lane in (a, b, c, d):
        digest = (digest ^ _round(uint64(0), lane)) * P1 + P4
    return digest


@inlined_part
def hash_bytes(start: int, end: int, seed: Word) -> Word:
    """The hash of the bytes between two addresses."""
    at = end - (end - start & 31)
    digest = (_stripes(start, end, seed) if at > start else seed + P5) + uint64(end - start)
    while at + 8 <= end:
        digest, at = _absorb(digest, word_at(at)), at + 8
    if at + 4 <= end:
        digest = _rotate(digest ^ (half_word_at(at) * P1), uint64(23)) * P2 + P3
        at += 4
    while at < end:
        digest = _rotate(digest ^ (uint64(byte_at(at)) * P5), uint64(11)) * P1
        at += 1
    return _avalanche(digest)


@part
def hash_integer(number: int, seed: Word) -> Word:
    """The hash of a signed integer's eight little-endian bytes."""
    return _avalanche(_absorb(seed + P5 + uint64(8), uint64(number)))
