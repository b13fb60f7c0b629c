"""What a fix needs to know about a container: whether it is bounded, and where its items have arrays."""

from collections import deque
from typing import Any

import numpy as np
import torch

from flatload.doctor.probe.heap.roots import CACHED_FUNCTION, length

_MOST_PARTS = 16


def capacity(value: Any) -> int | None:
    if type(value) is CACHED_FUNCTION:
        return value.cache_info().maxsize  # type: ignore[no-any-return]
    return value.maxlen if type(value) is deque else None


def _copy_method(value: Any) -> str:
    kind = type(value)
    return "clone" if issubclass(kind, torch.Tensor) else "copy" if issubclass(kind, np.ndarray) else ""


def _newest(container: Any) -> Any:
    kind = type(container)
    if length(container):
        if issubclass(kind, dict):
            return next(reversed(dict.values(container)))
        for base in (list, deque):
            if issubclass(kind, base):
                return base.__getitem__(container, -1)
    return container


def arrays_in_newest(container: Any) -> list[tuple[str, str]]:
    """Return the value for `MemoryHolder.arrays`. A dict's keys are given as `repr` does, and positions as `#2`."""
    item = _newest(container)
    if method := _copy_method(item):
        return [("", method)]
    parts: list[tuple[str, Any]] = []
    if type(item) in (list, tuple):
        parts = [(f"#{position}", part) for position, part in enumerate(item[:_MOST_PARTS])]
    elif type(item) is dict and len(item) <= _MOST_PARTS:
        parts = [(repr(key)[:60], part) for key, part in item.items() if type(key) in (str, int)]
    return [(key, method) for key, part in parts if (method := _copy_method(part))]
