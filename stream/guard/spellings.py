"""How the large values of each field are spelt, so that a warning can name one."""

from collections.abc import Sequence

from onnstream.model.batch import Batch
from onnstream.model.encoding.naming import name_of
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.guard.kept import has_value

Value = tuple[int, int]  # a field's place, and a key


class Spellings:
    def __init__(self, features: FeatureSettings) -> None:
        self._features = features
        self.known: dict[Value, str] = {}

    def look_for(self, large: Sequence[Value], latest: Batch) -> None:
        """A value that the `latest` events can't name is looked for the next time."""
        self.known = {value: self.known[value] for value in large if value in self.known}
        for value in large:
            if value not in self.known:
                name = name_of(self._features, *value, latest[has_value(latest, *value)])
                if name is not None:
                    self.known[value] = name

    def of(self, field: int, key: int) -> str | None:
        return self.known.get((field, key))
