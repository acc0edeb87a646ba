"""The values that are to be forgotten, and how to find them among keys, texts and events."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding import values
from onnstream.model.encoding.encoder import missing_keys
from onnstream.model.encoding.keys import field_seed, text_key
from onnstream.model.encoding.naming import LONGEST_NAME
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import Erasure
from onnstream.model.table import keymap


def keys_of_texts(features: FeatureSettings, field: str, texts: Sequence[str]) -> np.ndarray:
    """Sorted, and without the missing value. A list's text stands for its members, and may be one itself."""
    seed, spelling = field_seed(field), features.spelling
    spelt = [values.category_text(text, spelling) for text in texts]
    if field in features.multi_valued:
        spelt += [member for text in texts for member in values.category_list(text, spelling)]
    return np.unique(np.fromiter((text_key(text, seed) for text in spelt if text), np.uint64))


class ForgottenValues:
    def __init__(self, features: FeatureSettings, erasures: Sequence[Erasure], carried: Sequence[str] = ()) -> None:
        """`carried` names the columns of each batch's `carried`."""
        erasures = sorted(erasures, key=lambda each: each.until)  # so that a key's latest counts
        self.keys = np.concatenate([each.keys for each in erasures])
        self.fields = {each.field for each in erasures}
        self._features, self._carried, self._missing_keys = features, carried, missing_keys(features.fields)
        self._places = [place for place, field in enumerate(features.fields) if field in self.fields]
        self._until = np.array([-np.inf, *(each.until for each in erasures)])
        self._slots = keymap.empty_map(len(self.keys))
        numbers = np.arange(1, len(erasures) + 1, dtype=np.uint64)
        keymap.put(self._slots, self.keys, numbers.repeat([len(each.keys) for each in erasures]))

    def among(self, keys: np.ndarray) -> np.ndarray:
        """A mask of the same shape."""
        return self._erasure_of(keys) > 0

    def has_key(self, key: int) -> bool:
        return bool(self.among(np.array([key], np.uint64))[0])

    def has_text(self, field: str, text: str) -> bool:
        return field in self.fields and bool(self.among(keys_of_texts(self._features, field, [text])).any())

    def may_have_name(self, field: str, name: str) -> bool:
        """A warning's name for a value may be cut off."""
        return len(name) == LONGEST_NAME or self.has_text(field, name)

    def taken_from(self, batch: Batch) -> Batch:
        """The same events, with these values missing."""
        return self.taken_from_covered(batch, np.full(len(batch), np.nan))[0]

    def taken_from_covered(self, batch: Batch, times: np.ndarray) -> tuple[Batch, np.ndarray | None]:
        """The same, but for events that came after their value was forgotten. One with no time may not have.

        It also gives a mask [events, fields] of the cells that it has emptied, unless the batch is as it was.
        """
        if not len(batch) or times.min() > self._until[-1]:
            return batch, None
        plain = batch.keys.shape[1] - batch.bag_sizes.shape[1]
        is_changed = np.zeros(batch.keys.shape, bool)
        for place in (place for place in self._places if place < plain):
            is_changed[:, place] = self._covers(batch.keys[:, place], times)
        is_emptied = is_changed.copy()
        if self._places and self._places[-1] >= plain:
            batch = self._taken_from_lists(batch, times, is_changed[:, plain:], is_emptied[:, plain:])
        if not is_changed.any():
            return batch, None
        keys, carried = batch.keys.copy(), batch.carried.copy()
        keys[:, :plain] = np.where(is_changed[:, :plain], self._missing_keys[:plain], keys[:, :plain])
        for column, name in enumerate(self._carried[: carried.shape[1]]):
            if name in self._features.fields:
                carried[is_changed[:, self._features.fields.index(name)], column] = ""
        return replace(batch, keys=keys, carried=carried), is_emptied

    def _taken_from_lists(
        self, batch: Batch, times: np.ndarray, is_changed: np.ndarray, is_emptied: np.ndarray
    ) -> Batch:
        """Writes the two masks, which are [events, lists]."""
        sizes, lists = batch.bag_sizes, batch.bag_sizes.shape[1]
        cells = np.arange(sizes.size).repeat(sizes.ravel())
        if not (is_gone := self._covers(batch.bag_keys, times[cells // lists])).any():
            return batch
        left = np.bincount(cells[~is_gone], minlength=sizes.size).reshape(sizes.shape)
        is_changed[:], is_emptied[:] = left < sizes, left == 0
        emptied = np.flatnonzero(is_emptied)
        firsts, keys = np.searchsorted(cells, emptied), batch.bag_keys.copy()
        keys[firsts], is_gone[firsts] = self._missing_keys[-lists:][emptied % lists], False
        return replace(batch, bag_sizes=left.clip(1).astype(sizes.dtype), bag_keys=keys[~is_gone])

    def _covers(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        numbers = self._erasure_of(keys)
        return (numbers > 0) & ~(times > self._until[numbers])

    def _erasure_of(self, keys: np.ndarray) -> np.ndarray:
        """Counted from 1, and 0 for any other key."""
        numbers = np.zeros(keys.size, np.uint64)
        keymap.fill_in(self._slots, keys.ravel(), numbers)
        return numbers.view(np.int64).reshape(keys.shape)
