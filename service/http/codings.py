"""Inflates a body that has a Content-Encoding, and stops where it passes the limit."""

import zlib
from collections.abc import Sequence

from onnstream.service.http.refusal import Refusal

_GZIP, _ZLIB, _BARE = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS
_MOST_MEMBERS = 128  # each costs a copy of the rest. A writer of 64 KiB blocks fills 4 MiB with half as many


def coding_of(headers: Sequence[str]) -> str | None:
    """From the values of Content-Encoding. None for a plain body."""
    names = [name.strip().lower() for header in headers for name in header.split(",")]
    match [name for name in names if name not in ("", "identity")]:
        case []:
            return None
        case ["gzip" | "x-gzip"]:
            return "gzip"
        case ["deflate"]:
            return "deflate"
    raise Refusal(415, f"Content-Encoding {', '.join(headers)!r} is not read: use gzip or deflate, or leave it out")


def inflate(body: bytes, coding: str, most_bytes: int) -> bytes:
    """The first `most_bytes` of it. A gzip body may be several members, one after another."""
    pieces, room = [], most_bytes
    for _ in range(_MOST_MEMBERS if coding == "gzip" else 1):
        inflater = zlib.decompressobj(_GZIP if coding == "gzip" else _ZLIB if _has_zlib_header(body) else _BARE)
        try:
            pieces.append(inflater.decompress(body, room))
        except zlib.error as error:
            raise Refusal(400, f"the body is not {coding}, as its Content-Encoding says: {error}") from None
        room, body = room - len(pieces[-1]), inflater.unused_data
        if not room or (inflater.eof and not body):
            return b"".join(pieces)
        if not inflater.eof:
            raise Refusal(400, f"the body's {coding} stream is cut off: close the compressor before sending it")
    raise Refusal(400, f"the body goes on after its {coding} stream: compress it in one piece")


def _has_zlib_header(body: bytes) -> bool:
    """HTTP's deflate has one. Go's compress/flate and .NET's DeflateStream write none."""
    return len(body) > 1 and body[0] & 15 == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
