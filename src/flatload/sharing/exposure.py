"""Estimating, from a few items, how much of a container a forked worker copies by reading it."""

import gc
import mmap
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload.objects.walk import CODE

_DEEPEST = 8
_MOST_PER_LEVEL = 512
_FEW_HOLDERS = 4
_TENSOR_BYTES = 500  # Its Python object, and the C++ objects of the tensor and its storage.


@dataclass
class Exposure:
    size: int = 0
    """The bytes that reading writes to. That leaves out arrays' elements, and all but a page of a long string. An
    object with several holders counts as a share for each."""
    addresses: list[int] = field(default_factory=list)
    """Some of those objects."""


def estimate(sample: list[Any], length: int) -> Exposure:
    """`sample` is a list that holds some of `length` items. Nothing else of ours may hold any."""
    exposure, size = Exposure(), 0.0
    level: list[list[Any]] = [[item, length / len(sample)] for item in sample]  # With how many each stands for.
    for depth in range(_DEEPEST):
        below: dict[int, list[Any]] = {}
        counts = [_references(entry) - _OURS - (depth == 0) for entry in level]
        for entry, holders in zip(level, counts, strict=True):
            # An object that a few others hold is copied whole by reading any one of them.
            part, weight = entry[0], entry[1] / (holders if holders > _FEW_HOLDERS else 1)
            size += weight * _bytes_written_to(part)
            if holders < 100 and len(exposure.addresses) < _MOST_PER_LEVEL:
                exposure.addresses.append(id(part))
            _add_parts(below, part, weight)
        level, part = list(below.values()), None
        if (step := len(level) // _MOST_PER_LEVEL) > 1:
            level = [[entry[0], entry[1] * step] for entry in level[::step]]
        below.clear()
    exposure.size = int(size)
    return exposure


def _add_parts(below: dict[int, list[Any]], holder: Any, weight: float) -> None:
    if type(holder) in ATOMS:
        return
    if type(holder) in (list, tuple) and (step := len(holder) // _MOST_PER_LEVEL) > 1:
        holder, weight = holder[::step], weight * step
    elif type(holder) in (dict, set) and len(holder) > 16 * _MOST_PER_LEVEL:
        return
    for part in gc.get_referents(holder):
        if not issubclass(type(part), CODE):
            entry = below.setdefault(id(part), [part, 0.0])
            entry[1] = max(entry[1], weight)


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
