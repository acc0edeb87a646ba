"""What a logged choice holds beside its event. A bidder has none of it to send, so none of it is a field."""

import re

from onnstream.stream.files.records import Record, from_json

_OF_A_REQUEST = ("candidates", "values", "seed")
_OF_AN_ANSWER = ("choice", "propensities", "ctr", "cvr", "spread", "cvr_spread", "version")
_LISTS_OBJECTS = re.compile(r"\s*\[\s*\{").match
LEFT_OUT = "it belongs to the logged choice, and not to the event"
NO_AD = (
    "the events hold none of their candidates' keys, so a model would learn nothing about the ads. Log the context's "
    "fields and the chosen candidate's side by side"
)


class ChoiceTrimmer:
    """Takes those keys out as the events are read, since long lists of candidates would fill the memory."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}  # that were taken out
        self.candidates = 0
        self._has_ad: bool | None = None

    @property
    def lacks_the_ad(self) -> bool:
        return self._has_ad is False

    def trim(self, record: Record) -> Record:
        listed = record.get("candidates")
        listed = from_json(listed) if isinstance(listed, str) and _LISTS_OBJECTS(listed) else listed
        objects = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        if not (objects or self.names or {"candidates", "choice"} <= record.keys()):
            return record
        self.candidates += len(objects)
        if objects and not self._has_ad:
            own = {name.partition(".")[0] for name in record}
            self._has_ad = any(key.partition(".")[0] in own for each in objects for key in each)
        # An event's own `version` or `seed` stays, unless the whole answer was logged.
        names = (*_OF_A_REQUEST, *_OF_AN_ANSWER) if "propensities" in record else ("candidates", "values", "choice")
        self.names |= dict.fromkeys(name for name in names if name in record)
        return {name: value for name, value in record.items() if name not in names}
