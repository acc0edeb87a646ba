"""Cuts JSON text into events, whether they stand one to a line, over many lines, side by side or in one array.

Nothing here judges what is valid. A broken event is handed on as it is, for the decoder to reject.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from stream.files.blocks import JsonBlock
from stream.files.opening import Lines, OpenFile
from stream.files.records import as_json, objects_in

_START = re.compile(r'(.*\n)?[\s\x1e]*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$')  # perhaps below a comment
_STRING = r'"(?:[^"\\\n]++|\\.?)*+'  # without its closing quote, which a broken one lacks
_UP_TO_BRACKET = re.compile(rf'(?:[^"{{}}\[\]]++|{_STRING}"?)*+')
_CLOSED_STRINGS = re.compile(rf'(?:[^"]++|{_STRING}["\n])*+')
_SIDE_BY_SIDE = re.compile(rb"\}[ \t]*\{")
_BETWEEN_EVENTS = ", \t\n\x1e"  # the last opens each record of RFC 7464, which `jq --seq` writes
_DEEPEST = 1000


def is_json(head: str) -> bool:
    return bool(_START.match(head))


def read_json(
    file: OpenFile, head: str, encoding: str, size: int, longest: int, constants: Mapping[str, str]
) -> Iterator[JsonBlock]:
    """`constants` are added to each event that has no such key of its own."""
    if _has_one_a_line(head):
        runs: Iterator[tuple[list[int], list[bytes]]] = map(_by_line, file.lines(encoding, size, longest))
    else:
        runs = _by_brackets(file.pieces(encoding, size), longest)
    for lines, messages in runs:
        if constants:
            members = as_json(dict(constants))[1:-1]
            messages = [_with_members(message, members, constants) for message in messages]
        yield JsonBlock(np.array(lines, np.int64), [], file.fraction_read, messages, longest)


def _has_one_a_line(head: str) -> bool:
    lines = [line for line in map(str.strip, head.split("\n", 100)[:100]) if line.startswith(("{", "[", '"'))]
    is_spread = "\x1e" in head or any(line.startswith('"') for line in lines)
    return bool(lines) and not is_spread and objects_in(_as_bytes(lines[0])) is not None


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _by_line(run: Lines) -> tuple[list[int], list[bytes]]:
    data = _as_bytes(run.text)
    lines = data.split(b"\n")
    kept = [(number, line) for number, line in enumerate(lines, run.first) if line.strip()]
    if _SIDE_BY_SIDE.search(data):  # as where `cat` joined two files, and the first had no last line end
        kept = [(number, event) for number, line in kept for event in _apart(line)]
    return [number for number, _ in kept], [message for _, message in kept]


def _apart(line: bytes) -> list[bytes]:
    if not _SIDE_BY_SIDE.search(line) or objects_in(line) is not None:
        return [line]
    text = line.decode(errors="surrogateescape")
    return [_as_bytes(text[start:end]) for start, end in _Scan(text, is_last=True).spans]


def _by_brackets(pieces: Iterator[Lines], longest: int) -> Iterator[tuple[list[int], list[bytes]]]:
    unfinished, line, is_skipping = "", 1, False
    while True:
        piece = next(pieces, None)
        text = unfinished + (piece.text if piece else "")
        scan = _Scan(text, is_last=piece is None)
        spans, unfinished = scan.spans, text[scan.done :]
        is_too_long = len(unfinished.strip(_BETWEEN_EVENTS)) > longest
        if is_too_long:
            spans.append((len(text) - len(unfinished.lstrip(_BETWEEN_EVENTS)), len(text)))
        if is_skipping and spans:  # the rest of an event that has been reported
            spans, is_skipping = spans[1:], False
        if is_too_long or not unfinished.strip(_BETWEEN_EVENTS):
            unfinished, is_skipping = scan.stand_in() if is_too_long else unfinished[-_DEEPEST:], is_too_long

        lines, counted = [], 0
        for start, _ in spans:
            line, counted = line + text.count("\n", counted, start), start
            lines.append(line)
        line += text.count("\n", counted) - unfinished.count("\n")
        yield lines, [_as_bytes(text[start:end]) for start, end in spans]
        if piece is None:
            return


class _Scan:
    """Finds the objects in a text, and whatever else stands between them. Brackets around them are passed over."""

    def __init__(self, text: str, *, is_last: bool) -> None:
        self.spans: list[tuple[int, int]] = []
        self.done = 0  # the rest needs the text that follows
        self._text = text
        start = after = depth = 0
        while (at := _UP_TO_BRACKET.match(text, after).end()) < len(text):  # type: ignore[union-attr]
            bracket = text[at]
            if depth == 0:
                self._add(after, at)
                start, depth = at, int(bracket == "{")
                self.done = after + len(text[after:at].rstrip()) if depth else at + 1  # an event keeps its indent
            elif bracket == "{" and self._starts_anew(start, after, at):
                self._add(start, at)
                start, depth, self.done = at, 1, text.rfind("\n", 0, at)
            elif (depth := depth + (1 if bracket in "{[" else -1)) == 0:
                self.spans.append((start, at + 1))
                self.done = at + 1
            after = at + 1
        self._after, self._depth = after, depth
        if is_last:
            self._add(self.done, len(text))
            self.done = len(text)

    def stand_in(self) -> str:
        """A short text that leaves as many brackets open as the unfinished one, and a quote if that does."""
        text = self._text
        brackets = "{" + "[" * min(self._depth - 1, _DEEPEST) if self._depth else "?"
        if _CLOSED_STRINGS.match(text, self._after).end() == len(text):  # type: ignore[union-attr]
            return brackets
        return brackets + '"' + "\\" * ((len(text) - len(text.rstrip("\\"))) % 2)

    def _add(self, start: int, end: int) -> None:
        if rest := self._text[start:end].lstrip(_BETWEEN_EVENTS):
            self.spans.append((end - len(rest), end - len(rest) + len(rest.rstrip(_BETWEEN_EVENTS))))

    def _starts_anew(self, start: int, after: int, at: int) -> bool:
        """Whether a brace is the next event's, since it starts a line no further in than the open event does."""
        text = self._text
        line = text.rfind("\n", after, at) + 1
        if not line or text[line:at].strip():
            return False
        indent = _indent(text, text.rfind("\n", 0, start) + 1)
        if at - line > indent:
            return False
        second_line = text.index("\n", start) + 1
        is_never_indented = text[second_line : second_line + indent + 1].lstrip().startswith('"')
        return not (is_never_indented and text[after - 1 : line].rstrip().endswith((":", "[", ",")))


def _indent(text: str, line: int) -> int:
    return re.compile(r"[ \t]*").match(text, line).end() - line  # type: ignore[union-attr]


def _with_members(message: bytes, members: bytes, constants: Mapping[str, str]) -> bytes:
    """Of two keys that are alike, the decoder takes the later."""
    if (inside := message.lstrip()).startswith(b"{"):
        return b"{" + members + (b"" if inside[1:].lstrip().startswith(b"}") else b",") + inside[1:]
    objects = objects_in(message)
    return b"[%b]" % b",".join(as_json({**constants, **record}) for record in objects) if objects else message
