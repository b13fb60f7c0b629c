"""Estimating sizes from a sample of what an object holds. Its users count different things on this walk.

Below a sampled container, an object counts in proportion to the references that lead to it from there. So a record that
three indexes share adds a third to each, and a string that every record shares adds nothing.

Holders are told by reference counts, so nothing here may keep an object in a variable while those are read.
"""

import abc
import gc
import itertools
import mmap
import sys
import types
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload.objects.walk import CODE, base_of

_BARRIERS = (*CODE, types.CodeType)
_NESTED_SAMPLES = 16
# Iterating over a dict or set touches every item, so one longer than this is sampled only at its ends.
_STEPPABLE = 2048
_GOLDEN = 0.6180339887498949
_FEW_HOLDERS = 4
_MANY_HOLDERS = 100
_MOST_ADDRESSES = 512
_TENSOR_BYTES = 500  # Its Python object, and the C++ objects of the tensor and its storage.


def spread(length: int, count: int, offset: float = 0.0) -> list[int]:
    """Return `count` positions that cover a range evenly, jittered so that they match no pattern in the data."""
    if length <= count:
        return list(range(length))
    return [int((i + (offset + i * _GOLDEN) % 1) * length / count) for i in range(count)]


@dataclass(slots=True)
class Part:
    value: Any
    count: float = 1.0
    """How many objects it represents."""
    references: int = 0
    """How many times sampling has reached it. If it never has, the part stands for itself alone."""

    def holders(self) -> int:
        return _reference_count(self) - _OURS


def _reference_count(part: Part) -> int:
    return sys.getrefcount(part.value)


_OURS = _reference_count(Part(object()))

Contents = tuple[Sequence[Any], float]
"""A sample of the objects that a value refers to, and how many objects each one represents."""


@dataclass
class SampledWalk(abc.ABC):
    stops: Container[int] = ()
    """The ids of objects that are counted elsewhere."""
    samples: int = 128
    offset: float = 0.0
    """Walks with different offsets sample different items."""
    counted: set[int] = field(default_factory=set)

    @abc.abstractmethod
    def _measure(self, part: Part, samples: int) -> Contents:
        """Count a part, and return its contents."""

    @abc.abstractmethod
    def _sharers(self, part: Part) -> int:
        """Among how many references a sampled part is divided."""

    def _walk(self, level: list[Part], deepest: int, least_count: float = 0.0) -> None:
        seen = {id(part.value) for part in level}
        for depth in range(deepest):
            below: dict[int, Part] = {}
            for part in level:
                self._visit(part, self.samples if depth < 3 and len(level) < 16 else _NESTED_SAMPLES, below)
            level = self._apportioned([part for key, part in below.items() if key not in seen], least_count)
            if not level:
                break
            seen.update(below)

    def _visit(self, part: Part, samples: int, below: dict[int, Part]) -> None:
        values, factor = self._measure(part, samples)
        for value in values:
            key = id(value)
            if key in self.stops or key in self.counted or issubclass(type(value), _BARRIERS):
                continue
            if part.references or factor > 1:
                _reach(below, value, part.count * factor)
            else:
                self.counted.add(key)
                below[key] = Part(value)

    def _apportioned(self, level: list[Part], least_count: float = 0.0) -> list[Part]:
        """Give each part its share, and keep a sample of them if they are many."""
        for part in level:
            if part.references:
                part.count /= max(self._sharers(part), 1)
        level = [part for part in level if part.count >= least_count]
        if len(level) > (most := self.samples * 4):
            factor, level = len(level) / most, [level[i] for i in spread(len(level), most, self.offset)]
            for part in level:
                part.count, part.references = part.count * factor, part.references or 1
        return level


def _reach(level: dict[int, Part], value: Any, count: float) -> None:
    if (part := level.get(id(value))) is None:
        part = level[id(value)] = Part(value, 0.0)
    part.count += count
    part.references += 1


def contents(value: Any, samples: int, offset: float) -> Contents:
    kind = type(value)
    if kind in ATOMS:
        return (), 1.0
    if issubclass(kind, np.ndarray):
        if value.dtype != object or not value.size:
            return (), 1.0
        items = np.asarray(value).flat[spread(value.size, samples, offset)].tolist()
        return items, value.size / len(items)
    if (base := base_of(value)) and (length := base.__len__(value)) > samples:
        if base is dict:
            pairs = _some(dict.items(value), length, samples, offset)
            return [part for pair in pairs for part in pair], length / len(pairs)
        if base in (list, tuple):
            return [base.__getitem__(value, i) for i in spread(length, samples, offset)], length / samples
        return list(itertools.islice(base.__iter__(value), samples)), length / samples
    parts = gc.get_referents(value)
    if kind is types.FunctionType:  # It doesn't hold its module's data, though it refers to all of it.
        parts = [part for part in parts if part is not value.__globals__ and part is not value.__builtins__]
    if len(parts) > 2 * samples:
        return [parts[i] for i in spread(len(parts), 2 * samples, offset)], len(parts) / (2 * samples)
    return parts, 1.0


def _some(items: Any, length: int, samples: int, offset: float) -> list[Any]:
    if length <= _STEPPABLE:
        every = list(items)
        return [every[i] for i in spread(length, samples, offset)]
    skipped = int(offset * _STEPPABLE / 2)
    return [item for end in (items, reversed(items)) for item in itertools.islice(end, skipped, skipped + samples // 2)]


@dataclass
class Exposure:
    """What a forked worker copies by reading something."""

    size: int = 0
    """The bytes that reading writes to. That leaves out arrays' elements, and all but a page of a long string."""
    addresses: list[int] = field(default_factory=list)
    """Some of those objects."""

    @staticmethod
    def of_items(sample: list[Any], length: int) -> "Exposure":
        """`sample` is a list that holds some of `length` items. Nothing else of ours may hold any."""
        return _ExposureWalk().items(sample, length)

    @staticmethod
    def of_objects(objects: list[Any], stops: Container[int]) -> "Exposure":
        """That of these very objects and of what lies just inside them, other than the objects with these ids."""
        return _ExposureWalk(stops).exposure(list(map(Part, objects)), deepest=3)


@dataclass
class _ExposureWalk(SampledWalk):
    _size: float = 0.0
    _addresses: list[int] = field(default_factory=list)
    _in_sample: dict[int, Part] = field(default_factory=dict)
    _widely_held: set[int] = field(default_factory=set)

    def items(self, sample: list[Any], length: int) -> Exposure:
        for position in range(len(sample)):
            _reach(self._in_sample, sample[position], length / len(sample))
        return self.exposure(self._apportioned(list(self._in_sample.values())), deepest=8)

    def exposure(self, level: list[Part], deepest: int) -> Exposure:
        self._walk(level, deepest)
        return Exposure(int(self._size), self._addresses)

    def _sharers(self, part: Part) -> int:
        holders = part.holders() - part.references * (id(part.value) in self._in_sample)
        if holders >= _MANY_HOLDERS:
            self._widely_held.add(id(part.value))
        # An object that a few others hold is copied whole by reading any one of them.
        return holders if holders > _FEW_HOLDERS else part.references

    def _measure(self, part: Part, samples: int) -> Contents:
        self._size += part.count * _bytes_written_to(part.value)
        if len(self._addresses) < _MOST_ADDRESSES and id(part.value) not in self._widely_held:
            self._addresses.append(id(part.value))
        return contents(part.value, samples, self.offset)


def _bytes_written_to(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return _TENSOR_BYTES
    if kind in ATOMS or kind in (list, tuple, dict):
        return min(sys.getsizeof(value), mmap.PAGESIZE)
    # Another class's `__sizeof__` may be the user's code.
    return np.ndarray.__basicsize__ if issubclass(kind, np.ndarray) else kind.__basicsize__ + 64
