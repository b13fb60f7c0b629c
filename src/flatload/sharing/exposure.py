"""Estimating, from a few items, how much of a container a forked worker copies by reading it."""

import gc
import mmap
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload.objects.walk import ATOMS, CODE

_DEEPEST = 8
_MOST_PER_LEVEL = 512
_FEW_HOLDERS = 4
_TENSOR_BYTES = 500  # Its Python object, and the C++ objects of the tensor and its storage.


@dataclass
class Exposure:
    """Sizes are in bytes, for the whole container. An object with several holders counts as a share for each."""

    size: int = 0
    """All that a read writes to. That leaves out arrays' elements, and all but a page of a long string."""
    by_reference: Counter[str] = field(default_factory=Counter)
    """The part that copy on read doesn't cover, by type. The key is "" for objects that have several holders."""
    addresses: list[int] = field(default_factory=list)
    """Some of the objects in that part."""


def estimate(sample: list[Any], length: int, can_copy: Callable[[Any], bool]) -> Exposure:
    """`sample` is a list that holds some of a container's `length` items. Nothing else of ours may hold any."""
    exposure, size = Exposure(), 0.0
    # An entry has an object, how many it stands for, and why it isn't copied, or None.
    level: list[list[Any]] = [[item, length / len(sample), None] for item in sample]
    for depth in range(_DEEPEST):
        below: dict[int, list[Any]] = {}
        counts = [_references(entry) - _OURS - (depth == 0) for entry in level]
        for entry, holders in zip(level, counts, strict=True):
            # An item that a few containers hold is copied whole by reading any one of them.
            part, weight, reason = entry[0], entry[1] / max(holders / (1 if depth else _FEW_HOLDERS), 1), entry[2]
            if reason is None and (holders > 1 or not can_copy(part)):
                reason = "" if holders > 1 else type(part).__name__
            amount = weight * _bytes_written_to(part)
            size += amount
            if reason is not None and amount >= 1:
                exposure.by_reference[reason] += int(amount)
                if holders < 100 and len(exposure.addresses) < _MOST_PER_LEVEL:
                    exposure.addresses.append(id(part))
            _add_parts(below, part, weight, reason)
        level, part = list(below.values()), None
        if (step := len(level) // _MOST_PER_LEVEL) > 1:
            level = [[entry[0], entry[1] * step, entry[2]] for entry in level[::step]]
        below.clear()
    exposure.size = int(size)
    return exposure


def _add_parts(below: dict[int, list[Any]], holder: Any, weight: float, reason: str | None) -> None:
    if type(holder) in ATOMS or (type(holder) in (list, tuple, dict, set) and len(holder) > 16 * _MOST_PER_LEVEL):
        return
    for part in gc.get_referents(holder):
        if not issubclass(type(part), CODE):
            below.setdefault(id(part), [part, 0.0, reason])[1] += weight


def _references(entry: list[Any]) -> int:
    return sys.getrefcount(entry[0])


_OURS = _references([object()])


def _bytes_written_to(part: Any) -> int:
    kind = type(part)
    if issubclass(kind, torch.Tensor):
        return _TENSOR_BYTES
    if kind in ATOMS or kind in (list, tuple, dict):
        return min(sys.getsizeof(part), mmap.PAGESIZE)
    # Another class's `__sizeof__` may be the user's code.
    return np.ndarray.__basicsize__ if issubclass(kind, np.ndarray) else kind.__basicsize__ + 64
