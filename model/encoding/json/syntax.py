"""Whether bytes are JSON, and the Python objects that they stand for. Python's bare NaN and Infinity are let by."""

import json
import math
import sys
from typing import Any

import msgspec

from onnstream.model.encoding.values import BareNumber

MAX_DIGITS = sys.int_info.default_max_str_digits

check_syntax = msgspec.json.Decoder(msgspec.Raw).decode  # builds nothing, and does not check the UTF-8 inside text
_decode = msgspec.json.Decoder().decode


def check_loosely(text: bytes | bytearray) -> None:
    """Raises what msgspec does. An empty list is valid in just the places where a bare word is, in quotes too."""
    check_syntax(text.replace(b"-Infinity", b"[       ]").replace(b"Infinity", b"[      ]").replace(b"NaN", b"[ ]"))
    text.decode()


def decode(text: bytes | bytearray) -> Any:
    """A number too large for Python becomes infinity, so that it spoils only the field that holds it."""
    try:
        return _decode(text)
    except msgspec.DecodeError:
        check_loosely(text)
    return json.loads(text.decode(), parse_constant=BareNumber, parse_int=_integer)


def decode_number(token: bytes | bytearray) -> Any:
    try:
        return _decode(token)
    except msgspec.DecodeError:
        return BareNumber(token) if token.endswith((b"N", b"y")) else math.inf


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= MAX_DIGITS else math.inf
