"""Pieces of HTML. Whatever is called `text`, a heading or a cell is escaped here, and a `body` is HTML already."""

import re
from collections.abc import Sequence
from html import escape


def section(name: str, heading: str, *bodies: str) -> str:
    return f'<section id="{name}"><h2>{escape(heading)}</h2>{"".join(bodies)}</section>'


def block(name: str, heading: str, *bodies: str) -> str:
    """A part of a section, which is printed on one page."""
    return f'<div class="block" id="{name}"><h3>{escape(heading)}</h3>{"".join(bodies)}</div>'


def columns(*bodies: str) -> str:
    return f'<div class="columns">{"".join(bodies)}</div>'


def folded(text: str, body: str) -> str:
    return f"<details><summary>{escape(text)}</summary>{body}</details>"


def words(text: str) -> str:
    """What stands in backticks is set as code, and a time stays on one line."""
    body = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text, quote=False))
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", r"<time>\g<0></time>", body)


def paragraph(text: str) -> str:
    return f"<p>{words(text)}</p>"


def verdict(text: str) -> str:
    return f'<p class="verdict">{words(text)}</p>'


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row has the headings."""

    def line(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"


def cards(rows: Sequence[Sequence[str]]) -> str:
    """A table that is too wide for a phone, where each row becomes a card."""
    headings = "".join(f"<th>{escape(heading)}</th>" for heading in rows[0])
    lines = (
        "".join(
            f'<td data-heading="{escape(name)}">{escape(cell)}</td>' for name, cell in zip(rows[0], row, strict=True)
        )
        for row in rows[1:]
    )
    return f'<table class="cards"><tr>{headings}</tr>{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def sentence(text: str) -> str:
    """Of a line that was written for the log. It may begin with a name, whose letters must stay as they are."""
    first = text.partition(" ")[0]
    return (text[0].upper() + text[1:] if first in _OPENINGS else text).removesuffix(".") + "."


_OPENINGS = "checkpoint", "going", "the", "these"
