"""Stacking large samples as they are read, so that a worker holds a batch once and not twice.

torch stacks after the last sample, when the dataset may have changed an earlier one. So an array is moved early only if
nothing else refers to it, to its memory, or to a container on the way to it. Its row then stands in for it.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload import _torch
from flatload.loader.fetch.batches import ARRAY_DTYPES, Allocate, is_plain

LARGE_BATCH = 8 << 20
LARGE_SAMPLE = 32 << 10
_MOST_FIELDS = 32

_form = operator.attrgetter("dtype", "shape")


def _holders(holder: Any, key: Any) -> tuple[int, ...]:
    """Count what refers to an item and to its memory."""
    counts = sys.getrefcount(holder[key]), weakref.getweakrefcount(holder[key])
    if type(item := holder[key]) is torch.Tensor:
        return *counts, *_torch.count_holders(item)
    return (*counts, item.flags.owndata) if type(item) is np.ndarray else counts


_NEW: list[Any] = [torch.empty(1, device="cpu"), np.empty(1), [], {}, ([],)]
_UNSHARED = {type(_NEW[place]): _holders(_NEW, place) for place in range(len(_NEW))}


class _Column(NamedTuple):
    stacked: torch.Tensor
    rows: list[Any]


class EarlyStacker:
    """Serves `default_collate` in a worker process.

    Args:
        copy: Copies an array or a tensor to a row of its own kind.
        serves: Whether `default_collate` will ask `finish` about a kind of array.
    """

    def __init__(self, allocate: Allocate, copy: Callable[[Any, Any], None], serves: Callable[[type], bool]) -> None:
        self._allocate, self._copy, self._serves = allocate, copy, serves
        self._columns: dict[tuple[Any, ...], _Column] = {}

    def move(self, samples: list[Any], position: int, count: int) -> bool:
        """Move the large arrays of one of a batch's `count` samples, and return whether to go on with the next."""
        samples[position] = self._moved(samples, position, (), position, count)
        return bool(self._columns)

    def _moved(self, holder: Any, key: Any, path: tuple[Any, ...], position: int, count: int) -> Any:
        kind = type(holder[key])
        is_array = kind is torch.Tensor or kind is np.ndarray
        if is_array:
            is_wanted = path in self._columns if position else self._is_large(holder[key], count)
        else:
            is_wanted = kind in _UNSHARED and len(holder[key]) <= _MOST_FIELDS
        if not is_wanted or (kind is torch.Tensor and not is_plain(holder[key])):
            return holder[key]
        if _holders(holder, key) != _UNSHARED[kind]:
            return holder[key]
        item = holder[key]
        if kind is dict:
            return {name: self._moved(item, name, (*path, name), position, count) for name in item}
        if not is_array:
            return kind([self._moved(item, place, (*path, place), position, count) for place in range(len(item))])
        if not position:
            stacked = self._allocate(
                (count, *item.shape), ARRAY_DTYPES[item.dtype] if kind is np.ndarray else item.dtype
            )
            self._columns[path] = _Column(stacked, list(stacked.numpy() if kind is np.ndarray else stacked))
        if not _fits(item, row := self._columns[path].rows[position]):
            return item
        self._copy(row, item)
        return row

    def _is_large(self, array: Any, count: int) -> bool:
        if not (is_plain(array) if type(array) is torch.Tensor else array.dtype in ARRAY_DTYPES):
            return False
        return array.nbytes >= max(LARGE_SAMPLE, LARGE_BATCH / count) and count > 1 and self._serves(type(array))

    def finish(self, batch: Sequence[Any]) -> torch.Tensor | None:
        """Return the stack of these arrays, if the first one was moved and the others fit beside it."""
        for stacked, rows in list(self._columns.values()):
            if batch[0] is rows[0] and len(batch) == len(rows):
                late = [(row, item) for row, item in zip(rows, batch, strict=True) if item is not row]
                if all(_fits(item, row) for row, item in late):
                    for row, item in late:
                        self._copy(row, item)
                    return stacked
        return None

    def end_batch(self) -> None:
        self._columns.clear()


def _fits(item: Any, row: Any) -> bool:
    """Whether stacking would only copy the item's values. It refuses an array with a negative stride, for one."""
    if type(item) is not type(row):
        return False
    is_ordinary = is_plain(item) if type(item) is torch.Tensor else item.flags.owndata or item.flags.forc
    return bool(is_ordinary and _form(item) == _form(row))
