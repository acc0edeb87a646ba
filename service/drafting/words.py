"""The words of a column's name, by which much of a draft is guessed."""

import re

CODE_WORDS = {
    *("id", "ids", "code", "key", "type", "zip", "ip", "hash", "category"),
    *("site", "user", "ad", "app", "campaign", "advertiser", "publisher", "creative", "device", "slot"),
}


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def own_words(name: str) -> set[str]:
    """Without those of the objects that hold it: `clicks` for metrics.clicks. A report's `Impr.` is no path."""
    return words_of(re.split(r"\.(?=\w)", name)[-1])
