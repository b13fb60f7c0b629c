"""Splitting an index into a chunked array into reads of single chunks. These are pure functions of shapes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload._signals import ordinary

Positions = npt.NDArray[np.intp]
Axis = int | range | Positions
"""The positions wanted along one axis. They are in bounds and not negative."""

# Copying this many unwanted bytes costs less than the extra system call that would skip them.
_NEGLIGIBLE_BYTES = 4096
_INTEGERS = int, np.integer


@dataclass(slots=True)
class ArraySelection:
    axes: list[Axis]
    fields: list[str]
    is_plain: bool
    """Whether the index consists of Python ints only, with no Ellipsis."""


def parse(index: Any, shape: tuple[int, ...]) -> ArraySelection | None:
    """Parse an index. Return None if it is out of bounds or unsupported, so that the wrapped array handles it."""
    given = index if isinstance(index, tuple) else (index,)
    fields = [part for part in given if isinstance(part, str)]
    parts = [part for part in given if not isinstance(part, str)]
    gaps = [position for position, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - len(parts) + len(gaps)
    if missing < 0 or len(gaps) > 1:
        return None
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing
    axes = []
    for part, length in zip(parts, shape, strict=True):
        if (axis := _axis(part, length)) is None:
            return None
        axes.append(axis)
    return ArraySelection(axes, fields, not gaps and all(type(part) is int for part in parts))


def _axis(part: Any, length: int) -> Axis | None:
    if type(part) is int or isinstance(part, np.integer):
        return int(part) % length if -length <= part < length else None
    if isinstance(part, slice):
        try:
            wanted = range(length)[part]
        except (TypeError, ordinary(ValueError)):
            return None
        return wanted if wanted.step > 0 else None
    if not isinstance(part, list | np.ndarray):
        return None
    positions = np.asarray(part)
    if positions.dtype == bool and positions.shape == (length,):
        return np.flatnonzero(positions)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        return None
    if positions.size and not -length <= int(positions.min()) <= int(positions.max()) < length:
        return None
    return positions.astype(np.intp) % max(length, 1)


def is_bounded(part: slice) -> bool:
    return isinstance(part.start, _INTEGERS) and isinstance(part.stop, _INTEGERS)


def split(axis: Axis, chunk: int) -> Iterator[tuple[int, range | Positions, slice | Positions]]:
    """For each chunk along an axis: its number, the positions wanted within it, and where they go in the result."""
    if isinstance(axis, int):
        yield axis // chunk, range(axis % chunk, axis % chunk + 1), slice(0, 1)
    elif isinstance(axis, range):
        done = 0
        while done < len(axis):
            number, first = divmod(axis[done], chunk)
            within = range(first, chunk, axis.step)[: len(axis) - done]
            yield number, within, slice(done, done + len(within))
            done += len(within)
    else:
        for number, places in group(axis // chunk):
            yield number, axis[places] % chunk, places


def group(numbers: Positions) -> Iterator[tuple[int, Positions]]:
    """Yield each distinct number, with the positions at which it occurs."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


@dataclass(slots=True)
class ChunkRows:
    """The part of a chunk to read: `length` bytes from each of `starts`, which together form a block of `shape`."""

    starts: list[int]
    length: int
    shape: tuple[int, ...]
    index: tuple[slice | Positions, ...]
    """The index that selects the wanted elements from that block."""


def as_index(within: range | Positions, shift: int = 0) -> slice | Positions:
    if isinstance(within, range):
        return slice(within.start - shift, within.stop - shift, within.step)
    return within - shift


def cut(wanted: tuple[range | Positions, ...], shape: tuple[int, ...], itemsize: int) -> ChunkRows:
    """Choose the rows of a chunk to read. Rows lie along the first axis with more than one wanted position."""
    depth = start = 0
    while depth < len(shape) - 1 and len(wanted[depth]) == 1:
        start = (start + int(wanted[depth][0])) * shape[depth + 1]
        depth += 1
    rows, inner = wanted[depth], shape[depth + 1 :]
    row_bytes = prod(inner) * itemsize
    low, high = (rows[0], rows[-1]) if isinstance(rows, range) else (int(rows.min()), int(rows.max()))
    count = high - low + 1
    if (count - len(rows)) * row_bytes <= (len(rows) - 1) * _NEGLIGIBLE_BYTES:
        starts, length, along = [(start + low) * row_bytes], count * row_bytes, as_index(rows, low)
    else:
        starts, length, along = [(start + int(row)) * row_bytes for row in rows], row_bytes, slice(None)
        count = len(rows)
    index = (*[slice(None)] * depth, along, *map(as_index, wanted[depth + 1 :]))
    return ChunkRows(starts, length, (*[1] * depth, count, *inner), index)
