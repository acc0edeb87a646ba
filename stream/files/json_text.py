"""Cuts JSON text into events, whether they stand one to a line, over many lines, side by side or in one array.

A broken event is handed on as it is, for the decoder to reject. Only a text that ends inside one is refused.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from onnstream.stream.files.blocks import Contents, JsonBlock
from onnstream.stream.files.opening import CutOff, Lines, OpenFile, as_bytes
from onnstream.stream.files.records import as_json, objects_in

_START = re.compile(r'(.*\n)?[\s\x1e]*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$')  # perhaps below a comment
_STRING = r'"(?>[^"\\\n]++|\\.?)*+'  # without its closing quote, which a broken one lacks
_UP_TO_BRACKET = re.compile(rf'(?>[^"{{}}\[\]]++|{_STRING}"?)*+')
_CLOSED_STRINGS = re.compile(rf'(?>[^"]++|{_STRING}["\n])*+')
_SIDE_BY_SIDE = re.compile(rb"\}[ \t]*\{")
_BETWEEN_EVENTS = ", \t\n\x1e"  # the last opens each record of RFC 7464, which `jq --seq` writes
_DEEPEST = 1000

_Run = tuple[list[int], list[bytes]]  # events, and before them the line of each


def is_json(head: str) -> bool:
    return bool(_START.match(head))


def read_json(
    file: OpenFile, head: str, encoding: str, size: int, longest: int, constants: Mapping[str, str], with_contents: bool
) -> Iterator[JsonBlock]:
    """`constants` are added to each event that has no such key of its own."""
    if _has_one_a_line(head):
        runs: Iterator[_Run] = (_by_line(run, file.name, longest) for run in file.lines(encoding, size, longest))
    else:
        runs = _by_brackets(file.pieces(encoding, size), file.name, longest)
    for lines, messages in runs:
        contents = Contents.of([message[:longest] + b"\n" for message in messages]) if with_contents else None
        if constants:
            members = as_json(dict(constants))[1:-1]
            messages = [_with_members(message, members, constants) for message in messages]
        yield JsonBlock(np.array(lines, np.int64), [], file.fraction_read, messages, longest, contents=contents)


def _has_one_a_line(head: str) -> bool:
    lines = [line for line in map(str.strip, head.split("\n", 100)[:100]) if line.startswith(("{", "[", '"'))]
    is_spread = "\x1e" in head or any(line.startswith('"') for line in lines)
    return bool(lines) and not is_spread and objects_in(as_bytes(lines[0])) is not None


def _by_line(run: Lines, file: str, longest: int) -> _Run:
    data = as_bytes(run.text)
    lines = data.split(b"\n")
    kept = [(number, line) for number, line in enumerate(lines, run.first) if line.strip()]
    if _SIDE_BY_SIDE.search(data):  # as where `cat` joined two files, and the first had no last line end
        kept = [(number, event) for number, line in kept for event in _apart(line)]
    if run.lacks_line_end and 0 < len(lines[-2].strip()) <= longest and kept and objects_in(kept[-1][1]) is None:
        raise CutOff.in_row(file, f"it ends inside the event in line {kept[-1][0]}")
    return [number for number, _ in kept], [message for _, message in kept]


def _apart(line: bytes) -> list[bytes]:
    if not _SIDE_BY_SIDE.search(line) or objects_in(line) is not None:
        return [line]
    text = line.decode(errors="surrogateescape")
    return [as_bytes(text[start:end]) for start, end in _Scan(text, is_last=True).spans]


def _by_brackets(pieces: Iterator[Lines], file: str, longest: int) -> Iterator[_Run]:
    unfinished, line, is_skipping, open_arrays = "", 1, False, 0
    while True:
        piece = next(pieces, None)
        text = unfinished + (piece.text if piece else "")
        scan = _Scan(text, is_last=piece is None)
        open_arrays += scan.opened_arrays
        if piece is None and scan.is_inside_event:
            last_line = line + text.rstrip().count("\n")
            raise CutOff.in_row(file, f"it ends inside an event, in line {last_line}")
        if piece is None and open_arrays > 0:
            raise CutOff(f"{file} is cut off: its JSON array is never closed. Copy or export it again")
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
        yield lines, [as_bytes(text[start:end]) for start, end in spans]
        if piece is None:
            return


class _Scan:
    """Finds the objects in a text, and whatever else stands between them. Brackets around them are passed over."""

    def __init__(self, text: str, *, is_last: bool) -> None:
        self.spans: list[tuple[int, int]] = []
        self.done = 0  # the rest needs the text that follows
        self.opened_arrays = 0  # around the events, less those that were closed
        self._text = text
        start = after = depth = 0
        while (at := _UP_TO_BRACKET.match(text, after).end()) < len(text):  # type: ignore[union-attr]
            bracket = text[at]
            if depth == 0:
                self._add(after, at)
                start, depth = at, int(bracket == "{")
                self.opened_arrays += (bracket == "[") - (bracket == "]")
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

    @property
    def is_inside_event(self) -> bool:
        return self._depth > 0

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
