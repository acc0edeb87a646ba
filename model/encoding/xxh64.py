"""XXH64 inside compiled code, where the xxhash library can't be called. A test holds the two equal."""

import numpy as np
from numba import uint64

from model.kernels.compiling import part

P1, P2, P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
P4, P5 = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5)
Word = np.uint64


@part
def _rotate(word: Word, bits: int) -> Word:
    return (word << uint64(bits)) | (word >> uint64(64 - bits))


@part
def _round(lane: Word, word: Word) -> Word:
    return _rotate(lane + word * P2, 31) * P1


@part
def _absorb(digest: Word, word: Word) -> Word:
    return _rotate(digest ^ _round(uint64(0), word), 27) * P1 + P4


@part
def _avalanche(digest: Word) -> Word:
    digest = (digest ^ (digest >> uint64(33))) * P2
    digest = (digest ^ (digest >> uint64(29))) * P3
    return digest ^ (digest >> uint64(32))


@part
def little_endian(data: np.ndarray, at: int, size: int) -> Word:
    word = uint64(0)
    for byte in range(size):
        word |= uint64(data[uint64(at + byte)]) << uint64(8 * byte)
    return word


@part
def hash_bytes(data: np.ndarray, start: int, end: int, seed: Word) -> Word:
    at = start
    digest = seed + P5
    if end - start >= 32:
        a, b, c, d = seed + P1 + P2, seed + P2, seed, seed - P1
        while at + 32 <= end:
            a, b = _round(a, little_endian(data, at, 8)), _round(b, little_endian(data, at + 8, 8))
            c, d = _round(c, little_endian(data, at + 16, 8)), _round(d, little_endian(data, at + 24, 8))
            at += 32
        digest = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            digest = (digest ^ _round(uint64(0), lane)) * P1 + P4
    digest += uint64(end - start)
    while at + 8 <= end:
        digest = _absorb(digest, little_endian(data, at, 8))
        at += 8
    if at + 4 <= end:
        digest = _rotate(digest ^ (little_endian(data, at, 4) * P1), 23) * P2 + P3
        at += 4
    for tail in range(at, end):
        digest = _rotate(digest ^ (uint64(data[tail]) * P5), 11) * P1
    return _avalanche(digest)


@part
def hash_integer(number: int, seed: Word) -> Word:
    """The hash of a signed integer's eight little-endian bytes."""
    return _avalanche(_absorb(seed + P5 + uint64(8), uint64(number)))
