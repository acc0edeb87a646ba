"""Matches the configured names with a file's own, whatever their letter case and the spaces around them."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches

from onnstream.model.errors import ConfigError

LABELS = ("0", "1", "-1", "0.0", "1.0", "true", "false", "yes")  # "No" may head a column of row numbers
_is_name = re.compile(r"[^\d@][^@]*").fullmatch  # some logs have addresses or IDs as their keys
_IMPRESSIONS = re.compile(r"(n|num|total|sum)?(impressions|imps|imprs?|views|shows|displays|impr?(ession)?(count|cnt))")


class MissingColumn(ConfigError):
    def __init__(
        self, name: str, file: str, present: Sequence[str], configured: str | None = None, *, may_be_row: bool = False
    ) -> None:
        """`configured` is the name as the configuration has it, such as hour(ts) for ts.

        What stands for a CSV's header may be a row, whose values no message may show.
        """
        self.name = configured or name
        if may_be_row and any(column.isdigit() or column.lower() in LABELS for column in present):
            advice = (
                f"Its first line looks like a row of {len(present)} cells. A file with no header needs [files] columns"
            )
        elif guess := nearest(name, present):
            advice = f'Did you mean "{guess}"?'
        elif may_be_row or not (names := list(filter(_is_name, present))):
            advice = "Add it, or name another. A file with no header needs [files] columns"
        else:
            shown = ", ".join(f'"{column[:30]}"' for column in names[:8]) + ", ..." * (len(names) > 8)
            advice = f"It has {shown}. Add it, or name another"
        super().__init__(f'"{name}" is not a column of {file}. {advice}')


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def letters(name: str) -> str:
    """The same for siteId and site_id."""
    return re.sub(r"[\W_]", "", plain(name))


def counts_impressions(name: str) -> bool:
    """Whether reports call their count of showings so."""
    return bool(_IMPRESSIONS.fullmatch(letters(name)))


def nearest(name: str, present: Sequence[str]) -> str | None:
    spellings = {plain(other): other for other in present}
    return next((spellings[match] for match in get_close_matches(plain(name), spellings, n=1)), None)


def find(name: str, present: Sequence[str], file: str) -> int | None:
    places = [place for place, column in enumerate(present) if column == name] or [
        place for place, column in enumerate(present) if plain(column) == plain(name)
    ]
    if len(places) > 1:
        raise ConfigError(f'columns {places[0] + 1} and {places[1] + 1} of {file} are both "{name}". Rename one')
    return places[0] if places else None
