"""Finding the list of indices that a sampler keeps for the length of an epoch."""

import gc
import sys
import types
from typing import Any

import torch

_LONG = 50_000
_MOST_VISITED = 300
_BARRIERS = (type, types.ModuleType, types.FunctionType, torch.utils.data.Dataset)


def index_lists(start: Any, dataset: Any) -> tuple[int, int]:
    """Return the length of the longest list of ints that a sampler or its iterator holds, and the bytes of all."""
    longest = size = 0
    queue, seen = [start], {id(start), id(dataset)}
    for value in queue:
        if type(value) in (list, tuple, dict, set) and len(value) > _MOST_VISITED:
            if type(value) is list and len(value) >= _LONG and type(last := max(value[-8:], key=sys.getsizeof)) is int:
                longest = max(longest, len(value))
                # The allocator rounds up to 16 bytes, and small ints are shared.
                size += sys.getsizeof(value) + (len(value) * -(-sys.getsizeof(last) // 16) * 16 if last > 256 else 0)
            continue
        for part in gc.get_referents(value):
            if id(part) not in seen and not issubclass(type(part), _BARRIERS) and len(queue) < _MOST_VISITED:
                seen.add(id(part))
                queue.append(part)
    return longest, size
