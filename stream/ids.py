"""The keys by which a click or a conversion finds its event."""

import re
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_intdigest

_UUID = re.compile(r"\{?[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}\}?").fullmatch
# As ${AUCTION_ID}, {clickid}, %%CLICK_ID%%, [CLICK_ID] or __CLICKID__. With no digits, it is no event's own ID.
_MACRO = re.compile(r"[$%{\[_<@#]{1,3}[A-Za-z_.:-]{2,40}[%}\]_>@#$]{0,3}").fullmatch


def is_macro(text: str) -> bool:
    """Whether it looks like a template that was never filled in."""
    return bool(_MACRO(text))


def id_keys(ids: np.ndarray) -> np.ndarray:
    """Each platform writes a UUID in its own way. Any other ID counts as it is written, letter case too."""
    texts = ids.tolist()
    if any(32 <= size <= 38 for size in set(map(len, texts))):
        texts = [text if len(text) == 36 and text.islower() else _spelt(text) for text in texts]
    return _hashed(texts)


def keys_as_written(ids: np.ndarray) -> np.ndarray:
    """For a checkpoint whose waiting clicks were hashed so. A hash cannot be respelt."""
    return _hashed(ids.tolist())


def _spelt(text: str) -> str:
    return str(UUID(text)) if _UUID(text) else text


def _hashed(texts: list[str]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))
