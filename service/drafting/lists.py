"""Tells lists of categories from what only looks like one: sizes, decimal commas, prose, and vectors of numbers."""

import re
from collections import Counter
from collections.abc import Iterable

from onnstream.model.encoding.lists import list_in_text, split_list
from onnstream.service.drafting.amounts import is_named_like_an_amount
from onnstream.service.drafting.words import words_of

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_ONLY_NUMBERS = re.compile(rf"(?:[\[({{]\s*)*{_NUMBER}(?:[\s,;|\[\]]+{_NUMBER})*[\s\])}}]*")
_ONE_NUMBER = re.compile(r"[-+]?(\d{1,3}([,.' ]\d{2,3})*[,.' ]\d{3}|\d+)([.,]\d+)?([eE][-+]?\d+)?")
_PAIR = re.compile(r"[1-9]\d{0,3}, ?[1-9]\d{0,3}")
_NO_TAG = re.compile(r"[()\[\]{},;?!\n\"]|://|[.:]$|/\d+\.\d")  # sentences, addresses, user agents
_SIZE_WORDS = {"size", "sizes", "adsize", "slotsize", "format", "dimensions", "dims", "wh", "resolution", "screen"}
_LIST_WORDS = {"tags", "usertag", "usertags", "segments", "ids", "categories", "cats", "keywords", "interests", "list"}
_AD_SIZES = {"300,250", "728,90", "320,50", "160,600", "300,600", "970,250", "336,280", "468,60", "320,480", "320,100"}
_SOME = 0.05  # of a column's cells


def vector_length(counts: Counter[str]) -> int | None:
    """The usual length, if the cells are lists of measurements such as an embedding, and not of IDs."""
    common = dict(counts.most_common(500))
    cells = [text for text in common if _ONLY_NUMBERS.fullmatch(text) and not _ONE_NUMBER.fullmatch(text)]
    if sum(common[text] for text in cells) <= 0.5 * sum(common.values()):
        return None
    rows = [[float(number) for number in re.findall(_NUMBER, text)] for text in cells]
    numbers = [number for row in rows for number in row]
    length, of_that_length = Counter(map(len, rows)).most_common(1)[0]
    is_fixed = of_that_length >= 0.9 * len(rows)
    if fractions := [number for number in numbers if number % 1]:
        # A taxonomy's codes, such as 1.2 and 1.15, are few and come again.
        is_vector = len(set(fractions)) > max(0.3 * len(fractions), 10) or (is_fixed and length >= 3)
    else:
        low, high = min(numbers), max(numbers)
        is_vector = is_fixed and length >= 8 and low >= -128 and high <= 255 and (low < -1 or high <= 1 or length >= 32)
    return length if is_vector and len(numbers) > len(rows) else None


def are_lists(name: str, counts: Counter[str]) -> bool:
    """Whether text is written as lists: in brackets, or with bars, commas, semicolons or spaces."""
    marked = sum(count for text, count in counts.items() if "|" in text or list_in_text(text) is not None)
    return marked > _SOME * counts.total() or any(_are_split_by(mark, name, counts) for mark in ",; ")


def are_sizes(name: str, counts: Counter[str]) -> bool:
    """A width and a height, as in 300,250."""
    pairs = Counter({text.replace(" ", ""): count for text, count in counts.items() if _PAIR.fullmatch(text)})
    are_standard = sum(pairs[size] for size in _AD_SIZES) >= 0.3 * pairs.total()
    are_few_and_large = len(pairs) <= 50 and all(50 <= int(side) <= 4096 for pair in pairs for side in pair.split(","))
    is_told = words_of(name) & _SIZE_WORDS or are_standard or (are_few_and_large and pairs.total() == counts.total())
    return bool(pairs.total() > 0.8 * counts.total() and is_told and not is_named_like_an_amount(name))


def _are_split_by(mark: str, name: str, counts: Counter[str]) -> bool:
    marked = [text for text in counts if mark in text]
    if sum(map(counts.__getitem__, marked)) <= 0.01 * counts.total() or are_sizes(name, counts):
        return False
    rows = [[member for member in map(str.strip, split_list(text)) if member] for text in counts]
    members = [member for row in rows for member in row]
    lengths = set(map(len, rows))
    if max(lengths) < 2 or _share(map(_NO_TAG.search, members)) > _SOME:
        return False
    if _share(map(_ONE_NUMBER.fullmatch, marked)) >= 0.9 and not words_of(name) & _LIST_WORDS:
        return not is_named_like_an_amount(name) and _are_ids_of_one_width(rows, members)
    if sum(member.count(" ") + 1 for member in members) > 2.5 * len(members):
        return False
    is_bare = mark != " " and max(lengths) >= 3 and _share(" " in text for text in counts) < _SOME
    return bool(words_of(name) & _LIST_WORDS) or is_bare or _share_a_vocabulary(rows)


def _are_ids_of_one_width(rows: list[list[str]], members: list[str]) -> bool:
    """10006,10110 and 101,205,317 could be numbers, but a number's parts differ in width or start with a zero."""
    widths = set(map(len, members))
    if len(widths) > 1 or not all(member.isdigit() and member[0] != "0" for member in members):
        return False
    return (widths.pop() >= 3 and _share_a_vocabulary(rows)) or max(map(len, rows)) >= 3


def _share_a_vocabulary(rows: list[list[str]]) -> bool:
    """A list's members stand in any place. In "Austin, TX", a state never comes first."""
    first = {row[0] for row in rows if row}
    return _share(member in first for row in rows for member in row[1:]) >= 0.3


def _share(truths: Iterable[object]) -> float:
    found = list(map(bool, truths))
    return sum(found) / max(1, len(found))
