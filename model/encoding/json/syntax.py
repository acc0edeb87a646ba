"""Whether bytes are JSON, and the Python objects that they stand for. Python's bare NaN and Infinity are let by."""

import json
import math
import sys
from typing import Any

import msgspec

from onnstream.model.encoding.values import BareNumber

check_strictly = msgspec.json.Decoder(msgspec.Raw).decode  # builds nothing, and does not check the UTF-8 inside text


def checked(text: bytes | bytearray) -> str:
    """Raises ValueError. An empty list is valid in just the places where a bare word is, in quotes too."""
    check_strictly(text.replace(b"-Infinity", b"[       ]").replace(b"Infinity", b"[      ]").replace(b"NaN", b"[ ]"))
    return text.decode()


def decode(text: bytes | bytearray) -> Any:
    return _DECODER.decode(checked(text))


def decode_number(token: bytes | bytearray) -> Any:
    return float(token) if ord(".") in token else _DECODER.raw_decode(token.decode())[0]


def _integer(digits: str) -> float:
    """One that is too long for Python becomes infinity, so that it spoils only the field that holds it."""
    return int(digits) if len(digits) <= sys.int_info.default_max_str_digits else math.inf


_DECODER = json.JSONDecoder(parse_constant=BareNumber, parse_int=_integer)
