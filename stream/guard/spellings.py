"""How the large values of each field are spelt, so that a warning can name one."""

from typing import NamedTuple

import numpy as np

from onnstream.model.batch import Batch
from onnstream.model.encoding.naming import name_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.stream.guard.kept import has_value

Value = tuple[int, int]  # a field's place, and a key

_MOST_LOOKS, _MOST_EVENTS, _MOST_KEYS = 256, 16_384, 1 << 20  # that are put off


class _Look(NamedTuple):
    fields: np.ndarray
    keys: np.ndarray
    events: Batch  # those that have their text


class Spellings:
    """Names are slow to find and seldom wanted, so the looks are put off. That changes none of them."""

    def __init__(self, features: FeatureSettings) -> None:
        self._features = features
        self._are_numbers = [field in (*features.numeric, *features.scaled) for field in features.fields]
        self._known: dict[Value, str] = {}
        self._looks: list[_Look] = []
        self._events = self._keys = 0  # that they hold

    def look_for(self, fields: np.ndarray, keys: np.ndarray, latest: Batch) -> None:
        """These values are large now. One that the `latest` events can't name is looked for the next time."""
        events = latest[np.empty(0, int) if latest.sampled_text is None else latest.sampled_text.nonzero()[0]]
        self._looks.append(_Look(fields, keys, events))
        self._events, self._keys = self._events + len(events), self._keys + events.keys.size + len(events.bag_keys)
        if len(self._looks) >= _MOST_LOOKS or self._events >= _MOST_EVENTS or self._keys >= _MOST_KEYS:
            self.known()

    def of(self, field: int, key: int) -> str | None:
        if self._are_numbers[field]:
            return name_of(self._features, field, key, Batch.none())
        return self.known().get((field, key))

    def known(self) -> dict[Value, str]:
        """Of categories, since a bucket's name needs no event."""
        if looks := self._looks:
            lasting, large_since = set(looks[-1].keys.tolist()), dict[int, int]()
            for number in reversed(range(len(looks))):
                lasting.intersection_update(looks[number].keys.tolist())
                large_since |= dict.fromkeys(lasting, number)
            large = zip(looks[-1].fields.tolist(), looks[-1].keys.tolist(), strict=True)
            categories = [(field, key) for field, key in large if not self._are_numbers[field]]
            names = {value: self._name(value, large_since[value[1]]) for value in categories}
            self.restore({value: name for value, name in names.items() if name is not None})
        return self._known

    def forget(self, values: ForgottenValues) -> None:
        self.restore({value: name for value, name in self.known().items() if not values.has_key(value[1])})

    def restore(self, known: dict[Value, str]) -> None:
        self._known, self._looks, self._events, self._keys = known, [], 0, 0

    def _name(self, value: Value, first_look: int) -> str | None:
        if not first_look and value in self._known:
            return self._known[value]
        for number, (_, _, events) in enumerate(self._looks[first_look:]):
            has_it = has_value(events, *value)
            is_worth_a_try = has_it.any() or not number  # some names need no text
            if is_worth_a_try and (name := name_of(self._features, *value, events[has_it])) is not None:
                return name
        return None
