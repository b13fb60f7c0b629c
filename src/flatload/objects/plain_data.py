"""Telling whether an attribute's value is plain data, saving it compactly, and putting it back in its place."""

import itertools
from collections import deque
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload.objects.state import from_portable, is_plain_array, to_portable

SCALARS = ATOMS - {bytes, complex}
"""The atoms that a saved state tracks as attributes. Adding one would change the fingerprints that it holds."""
_LONG = 4096


def encode(value: Any, most_bytes: float) -> tuple[str, Any] | None:
    """Return a copy for `decode`, or None unless it is numbers, text, arrays and builtin containers of that size."""
    if type(value) is list and _LONG < len(value) <= most_bytes / 8 and (indices := _encode_indices(value)):
        return indices
    return ("value", to_portable(value)) if _is_plain(value, most_bytes) else None


def _encode_indices(value: list[Any]) -> tuple[str, Any] | None:
    """A sampler's list of indices, or of batches of them, may have millions."""
    lengths = np.fromiter(map(len, value), np.int64) if set(map(type, value)) == {list} else None
    flat = (lambda: value) if lengths is None else (lambda: itertools.chain.from_iterable(value))
    if set(map(type, flat())) != {int}:
        return None
    try:
        numbers = np.fromiter(flat(), np.int32)
    except OverflowError:
        return None
    return "indices", to_portable((numbers, lengths))


def decode(encoding: str, content: Any) -> Any:
    content = from_portable(content)
    if encoding == "value":
        return content
    numbers, lengths = content
    if lengths is None:
        return numbers.tolist()
    flat = iter(numbers.tolist())
    return [list(itertools.islice(flat, length)) for length in lengths.tolist()]


def _is_plain(value: Any, most_bytes: float) -> bool:
    waiting, seen = [value], set()
    while waiting and most_bytes >= 0:
        kind = type(value := waiting.pop())
        if kind in (list, tuple, dict):
            if id(value) in seen and kind is not tuple:  # Saving would separate aliases, or never end.
                return False
            seen.add(id(value))
            most_bytes -= 8 * len(value)
            if most_bytes >= 0 and (kind is dict or not set(map(type, value)) <= {int, float}):
                waiting += [*value, *value.values()] if kind is dict else value
        elif kind in (str, bytes):
            most_bytes -= len(value)
        elif kind is torch.Tensor:
            if value.requires_grad or not value.is_cpu or value.layout != torch.strided:
                return False
            most_bytes -= value.nbytes
        elif is_plain_array(value):
            most_bytes -= value.nbytes
        elif kind not in SCALARS:
            return False
    return most_bytes >= 0


def overwrite(current: Any, value: Any) -> bool:
    """Give a container or array new contents, so that whatever else refers to it sees them. False if it can't be."""
    if isinstance(current, list | deque) and type(value) in (list, deque):
        current.clear()
        current.extend(value)
    elif isinstance(current, dict | set) and type(value) in (type(current), dict if isinstance(current, dict) else set):
        current.clear()
        current.update(value)
    elif type(current) is type(value) is torch.Tensor or type(current) is type(value) is np.ndarray:
        is_locked = not current.flags.writeable if isinstance(current, np.ndarray) else current.requires_grad
        if is_locked or (current.shape, current.dtype) != (value.shape, value.dtype):
            return False
        current[...] = value  # type: ignore[assignment]
    else:
        return False
    return True
