"""How the large values of each field are spelt, so that a warning can name one."""

from collections.abc import Sequence

from onnstream.model.batch import Batch
from onnstream.model.encoding.examples import text_of_key
from onnstream.model.encoding.settings import FeatureSettings
from onnstream.stream.guard.kept import has_value

_MAX_SPELLING = 200

Value = tuple[int, int]  # a field's place, and a key


class Spellings:
    def __init__(self, features: FeatureSettings) -> None:
        self._features = features
        first = len(features.categorical)
        self._of_numbers = range(first, first + len(features.numeric) + len(features.scaled))
        self.known: dict[Value, str] = {}

    def look_for(self, large: Sequence[Value], latest: Batch) -> None:
        """Some of the `latest` events carry their text. A value that none has is looked for the next time."""
        self.known = {value: self.known[value] for value in large if value in self.known}
        if unspelt := [value for value in large if value not in self.known and value[0] not in self._of_numbers]:
            latest = latest[latest.examples.astype(bool)]
            for value in unspelt:
                examples = latest.examples[has_value(latest, *value)][:4]
                text = text_of_key(self._features, examples, *value) if len(examples) else None
                if text is not None:
                    self.known[value] = text[:_MAX_SPELLING]

    def of(self, field: int, key: int) -> str | None:
        """A bucket, an hour, a default and the missing value need no example."""
        return self.known[field, key] if (field, key) in self.known else text_of_key(self._features, (), field, key)
