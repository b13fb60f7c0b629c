"""Finding the list of indices that a sampler keeps for the length of an epoch."""

import gc
import types
from typing import Any

import torch

from flatload.doctor.probe.heap.sizes import SizeEstimator

_LONG = 50_000
_MOST_VISITED = 300
_SAMPLED = 32
_BARRIERS = (type, types.ModuleType, types.FunctionType, torch.utils.data.Dataset)


def index_lists(start: Any, dataset: Any) -> tuple[int, int]:
    """Return the length of the longest list of ints that a sampler or its iterator holds, and the bytes of all."""
    longest = size = 0
    queue, seen = [start], {id(start), id(dataset)}
    for value in queue:
        if type(value) in (list, tuple, dict, set) and len(value) > _MOST_VISITED:
            if type(value) is list and len(value) >= _LONG and type(value[-1]) is int:
                longest = max(longest, len(value))
                size += int(SizeEstimator(samples=_SAMPLED).estimate(value).size)
            continue
        for part in gc.get_referents(value):
            if id(part) not in seen and not issubclass(type(part), _BARRIERS) and len(queue) < _MOST_VISITED:
                seen.add(id(part))
                queue.append(part)
    return longest, size
