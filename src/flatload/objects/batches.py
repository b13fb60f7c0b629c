"""A batch's structure: finding the arrays and tensors in it, and rebuilding it around other values."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from flatload._atoms import ATOMS
from flatload.objects.walk import instance_dict

# A sample may refer to a graph of objects of any size, or to its dataset.
_MOST_PARTS_OF_OBJECTS = 4096


def _any_object(value: Any) -> bool:
    return True


def arrays_in(batch: Any, enters: Callable[[Any], bool] = _any_object) -> list[Any]:
    """Find the arrays in a batch's containers, and the nearest of those in the other objects that it `enters`."""
    return [array for array, _ in weighted_arrays(batch, enters)]


def weighted_arrays(
    batch: Any, enters: Callable[[Any], bool] = _any_object, *, glance: int | None = None
) -> Iterator[tuple[Any, float]]:
    """Yield each array with the number of arrays that it stands for.

    A `glance` reads only that many items of each container, and takes a mapping that is no dict for an ordinary object,
    so that none of its code runs.
    """
    seen, room, mapping = set(), _MOST_PARTS_OF_OBJECTS, dict if glance else Mapping
    waiting = [(batch, 1.0, False)]
    for value, weight, is_in_object in waiting:
        if (kind := type(value)) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, np.ndarray | torch.Tensor):
            if issubclass(kind, np.ndarray) or value.layout == torch.strided:
                yield value, weight
            continue
        if issubclass(kind, mapping):
            value = dict.values(value) if glance else value.values()
        elif not issubclass(kind, list | tuple):
            if issubclass(kind, Dataset) or not enters(value):
                continue
            value, is_in_object = instance_dict(value).values(), True
        if glance and len(value) > glance:
            weight *= len(value) / glance
            value = islice(value, glance)
        items = list(islice(value, room if is_in_object else None))
        room -= len(items) * is_in_object
        waiting += [(item, weight, is_in_object) for item in items]


def map_children(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return the same kind of mapping or sequence with converted items. Any other value is returned unchanged."""
    if isinstance(value, Mapping):
        return with_items(value, {key: convert(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return with_items(value, dict(enumerate(map(convert, value))))
    return value


def with_items(container: Any, changes: Mapping[Any, Any]) -> Any:
    if isinstance(container, MutableMapping | list):
        changed = copy.copy(container)
        for key, item in changes.items():
            changed[key] = item
        return changed
    if isinstance(container, Mapping):
        return type(container)({**container, **changes})  # type: ignore[call-arg]
    items = [changes.get(position, item) for position, item in enumerate(container)]
    return container._make(items) if hasattr(container, "_make") else type(container)(items)
