"""The JSON value for each type that JSON lacks. These are the plain twins of the printing in `writing`."""

import math
import struct
from datetime import date, datetime, timedelta
from decimal import Decimal

_EPOCH = datetime(1970, 1, 1)
_LARGEST_DECIMAL_BYTES = 64
_LARGEST_SCALE = 200


def bytes_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def shortest_float32(value: float) -> float:
    """0.1 for the float32 that is nearest to 0.1, which is what its producer would have written in JSON."""
    if not math.isfinite(value) or value.is_integer():
        return value
    for digits in (6, 7, 8):
        rounded = float(f"{value:.{digits}g}")
        if struct.unpack("f", struct.pack("f", rounded))[0] == value:
            return rounded
    return float(f"{value:.9g}")


def time_text(seconds: int, nanoseconds: int, zone: str = "Z") -> str:
    """ISO 8601, with 0, 3, 6 or 9 digits of a second, as in Protobuf's JSON."""
    try:
        whole = (_EPOCH + timedelta(seconds=seconds)).isoformat()
    except OverflowError:
        whole = ""
    if not whole or not 0 <= nanoseconds < 10**9:
        return f"{seconds} s and {nanoseconds} ns after 1970"  # a bad time where it is used, and harmless elsewhere
    fraction = f".{nanoseconds:09d}".removesuffix("000").removesuffix("000").removesuffix(".000")
    return whole + fraction + zone


def date_text(days: int) -> str:
    try:
        return date.fromordinal(_EPOCH.toordinal() + days).isoformat()
    except (OverflowError, ValueError):
        return f"{days} days after 1970"


def decimal_text(unscaled: bytes, scale: int) -> str:
    """Without trailing zeros, so that 100000.000 is the ID 100000."""
    if len(unscaled) > _LARGEST_DECIMAL_BYTES or abs(scale) > _LARGEST_SCALE:
        return f"{unscaled.hex()} at scale {scale}"  # its digits could take any time and room
    text = format(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"), "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text
