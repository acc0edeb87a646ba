"""The keys by which a click or a conversion finds its event."""

import re

import numpy as np
from xxhash import xxh3_64_intdigest

_UUID = re.compile(r"\{?" + "-?".join(f"([0-9a-fA-F]{{{digits}}})" for digits in (8, 4, 4, 4, 12)) + r"\}?").fullmatch
_HEXADECIMAL = re.compile("[0-9a-fA-F]+").fullmatch
# As ${AUCTION_ID}, {clickid}, %%CLICK_ID%%, [CLICK_ID] or __CLICKID__. With no digits, it is no event's own ID.
_MACRO = re.compile(r"[$%{\[_<@#]{1,3}[A-Za-z_.:-]{2,40}[%}\]_>@#$]{0,3}").fullmatch


def is_macro(text: str) -> bool:
    """Whether it looks like a template that was never filled in."""
    return bool(_MACRO(text))


def id_keys(ids: np.ndarray) -> np.ndarray:
    """Each platform writes a UUID in its own way. Any other ID counts as it is written, letter case too."""
    texts = ids.tolist()
    sizes = set(map(len, texts))
    if sizes == {32} and _HEXADECIMAL(digits := "".join(texts)):  # spelling each takes as long as the rest of the join
        dashed = np.insert(np.frombuffer(digits.lower().encode(), "S1").reshape(-1, 32), [8, 12, 16, 20], "-", axis=1)
        return np.fromiter(map(xxh3_64_intdigest, dashed.view("S36").ravel().tolist()), np.uint64, len(texts))
    if any(32 <= size <= 38 for size in sizes):
        texts = [text if len(text) == 36 and text.islower() else _spelt(text) for text in texts]
    return _hashed(texts)


def keys_as_written(ids: np.ndarray) -> np.ndarray:
    """For a checkpoint whose waiting clicks were hashed so. A hash cannot be respelt."""
    return _hashed(ids.tolist())


def _spelt(text: str) -> str:
    """A UUID as `uuid.UUID` spells it, and sooner."""
    return "-".join(match.groups()).lower() if (match := _UUID(text)) else text


def _hashed(texts: list[str]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))
