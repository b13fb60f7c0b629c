"""Sizes as users write and read them."""

import numbers
import re

import bitmath

from flatload._errors import BadValueError
from flatload.memory.limits import headroom

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(%|b|[kmgt](?:i?b)?|)\s*", re.IGNORECASE)


def parse_size(value: object, name: str) -> int:
    """Bytes from a number, "4GiB", "512 MB" or "25%". `name` is the argument that an error should blame."""
    size = 0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        if match[2] != "%":
            text = match[1] + match[2].lower().replace("b", "B")  # To bitmath, a small b means bits.
            size = int(bitmath.parse_string(text, bitmath.SI, strict=False).bytes)
        elif float(match[1]) <= 100:
            size = int(headroom().limit * float(match[1]) / 100)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) < float("inf"):
        size = int(max(float(value), 0))
    if size <= 0:
        raise BadValueError(
            f'{name}={value!r} is not a size. Give a positive number of bytes, a size such as "4GiB" or "512 MB", '
            f'a share of the memory up to "100%", or "auto".'
        )
    return size


def format_size(size: float) -> str:
    best = bitmath.Byte(int(size)).best_prefix(bitmath.NIST)
    return f"{round(best.value, 2):g} {best.unit}" if best.value else "0 B"
