"""Estimating the memory that one object holds, from a sample of its contents.

Below a sampled container, an object counts in proportion to the references that lead to it from there. So a record that
three indexes share adds a third to each, and a string that every record shares adds nothing.
"""

import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload._atoms import ATOMS
from flatload._signals import ordinary
from flatload.doctor.probe.heap.batch_tracker import BatchTracker
from flatload.doctor.probe.heap.buffers import buffer_of, covered_bytes, fingerprint, spread, storage_of
from flatload.doctor.probe.heap.handles import holds_descriptor, reader_package
from flatload.memory.pages import PAGE

_BARRIERS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_NESTED_SAMPLES = 16
_DEEPEST = 12
# Iterating over a dict or set touches every item, so one longer than this is sampled only at its ends.
_STEPPABLE = 2048
_BULK = 2048
_HEADER = 160
# A buffer with a few holders is probably shared within one cycle. One with many is the program's live data.
_LEAST_SHARE = 0.25


@dataclass
class SizeEstimate:
    size: float = 0.0
    shared: float = 0.0
    buffers: float = 0.0
    reserved: float = 0.0
    batches: float = 0.0
    loaders: float = 0.0
    backing: float = 0.0
    viewed: float = 0.0
    descriptors: float = 0.0
    tensor_descriptors: float = 0.0
    readers: float = 0.0
    reader: str = ""
    fingerprint: int = 0
    graphs: list[tuple[Any, float]] = field(default_factory=list)
    """Autograd nodes, each with the number of tensors that it represents."""
    addresses: list[tuple[int, float]] = field(default_factory=list)
    """Sampled addresses, each with the bytes that it represents."""


@dataclass
class SizeEstimator:
    stops: Container[int]
    """The ids of objects that are counted elsewhere."""
    samples: int = 128
    offset: float = 0.0
    """Estimators with different offsets sample different items."""
    tracker: BatchTracker | None = None
    detailed: bool = False
    """Whether to take addresses and a fingerprint."""
    counted: set[int] = field(default_factory=set)
    _viewed: set[int] = field(default_factory=set)
    """The ids of storages reached through a view. The view's hidden base tensor is one more user of each."""
    _bases: set[int] = field(default_factory=set)
    """The ids of objects reached as the data behind a tensor or view."""

    def estimate(self, root: Any, *, alone: bool = False) -> SizeEstimate:
        """Estimate what `root` holds. With `alone`, leave out widely shared objects, which would outlive it."""
        result = SizeEstimate()
        seen = {id(root)}
        # Each entry is an object, the number of objects that it represents, and whether it was reached by sampling.
        level: list[list[Any]] = [[root, 1.0, alone]]
        for depth in range(_DEEPEST):
            below: dict[int, list[Any]] = {}
            for entry in level:
                self._visit(entry, self.samples if depth < 3 and len(level) < 16 else _NESTED_SAMPLES, result, below)
            level = [entry for key, entry in below.items() if key not in seen]
            if not level:
                break
            seen.update(below)
            for entry in level:
                if entry[2]:
                    entry[1] /= max(_holders(entry) - (id(entry[0]) in self._viewed), 1)
            if alone:
                level = [entry for entry in level if entry[1] >= _LEAST_SHARE]
            if len(level) > (most := self.samples * 4):
                factor = len(level) / most
                level = [[level[i][0], level[i][1] * factor, True] for i in spread(len(level), most, self.offset)]
        return result

    def _visit(self, entry: list[Any], samples: int, result: SizeEstimate, below: dict[int, list[Any]]) -> None:
        value, count, sampled = entry
        if type(value) in ATOMS and not self.detailed and id(value) not in self._bases:
            result.size += _shallow_size(value) * count
            return
        before = result.size
        self._add(value, count, result)
        parts, factor = _parts(value, samples, self.offset)
        covered = covered_bytes(value)
        if covered is not None:
            self._bases.update(map(id, parts))
        if id(value) in self._bases:
            result.backing += result.size - before
        elif covered:
            result.viewed += covered * count
        if parts and issubclass(type(value), torch.Tensor) and _torch.is_view(value):
            self._viewed.add(id(parts[0]))
        for part in parts:
            key = id(part)
            if key in self.stops or key in self.counted or issubclass(type(part), _BARRIERS):
                continue
            if sampled or factor > 1:
                below.setdefault(key, [part, 0.0, True])[1] += count * factor
            else:
                self.counted.add(key)
                below[key] = [part, 1.0, False]

    def _add(self, value: Any, count: float, result: SizeEstimate) -> None:
        kind = type(value)
        buffer = buffer_of(value)
        size = _shallow_size(value)
        marked = self.tracker.weight(value) if self.tracker and (buffer or kind is np.ndarray) else 0.0
        if buffer:
            # A batch in a shared block takes memory whether or not this process has touched it.
            size, addresses = (buffer.size, []) if marked else buffer.resident()
            result.reserved += (buffer.size - size) * count
            result.shared += size * count * buffer.shared
        else:
            addresses = []
        result.size += (size + _HEADER * bool(buffer)) * count
        if buffer and size > _BULK:
            result.buffers += size * count
        if marked:
            if not buffer:  # An array over a shared block, which has no other owner to count it.
                size = value.nbytes
                result.size += size * count
            result.batches += size * count * marked
        if issubclass(kind, torch.Tensor):
            if (node := value.grad_fn) is not None:
                result.graphs.append((node, count))
        elif issubclass(kind, (torch.utils.data.DataLoader, _torch.BaseIterator)) or kind.__name__ == "BatchIterator":
            result.loaders += count
        elif holds_descriptor(value):
            result.descriptors += count
            result.tensor_descriptors += count * bool(buffer)
        if package := reader_package(kind):
            result.readers, result.reader = result.readers + count, package
        if self.detailed:
            result.fingerprint = (result.fingerprint + fingerprint(value)) % 2**32
            # Reading a long string or an array writes only to the page that its header is in.
            result.addresses.append((id(value), (_HEADER if buffer else min(size, PAGE)) * count))
            if buffer and buffer.address and not buffer.shared:
                result.addresses += [(address, size * count / len(addresses)) for address in addresses]


def _references(entry: list[Any]) -> int:
    return sys.getrefcount(entry[0])


_OURS = _references([object()])


def _holders(entry: list[Any]) -> int:
    if type(entry[0]) is torch.UntypedStorage:
        return max(_torch.storage_users(entry[0]) - 1, 1)  # One of them is its Python object.
    return max(_references(entry) - _OURS, 1)


def _shallow_size(value: Any) -> int:
    kind = type(value)
    if kind in ATOMS:
        return (sys.getsizeof(value) + 15) & -16  # As the allocator rounds it.
    if issubclass(kind, torch.Tensor):
        return 400  # Includes the C++ object.
    # Don't call a `__sizeof__` written in Python: it may visit every item, as a DataFrame's does.
    if isinstance(kind.__sizeof__, types.FunctionType):
        return kind.__basicsize__
    try:
        return sys.getsizeof(value)
    except (TypeError, ordinary(ValueError), ordinary(RuntimeError)):
        return kind.__basicsize__


def _parts(value: Any, samples: int, offset: float) -> tuple[Sequence[Any], float]:
    """Return a sample of the objects that a value refers to, and how many objects each one represents."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return ([] if (storage := storage_of(value)) is None else [storage]), 1.0
    if issubclass(kind, np.ndarray):
        if value.base is not None:
            return [value.base], 1.0
        if value.dtype != object or not value.size:
            return [], 1.0
        items = np.asarray(value).flat[spread(value.size, samples, offset)].tolist()
        return items, value.size / len(items)
    for base in (list, tuple):
        if issubclass(kind, base) and (length := base.__len__(value)) > samples:
            return [base.__getitem__(value, i) for i in spread(length, samples, offset)], length / samples
    if issubclass(kind, dict) and (length := dict.__len__(value)) > samples:
        pairs = _some(dict.items(value), length, samples, offset)
        return [part for pair in pairs for part in pair], length / len(pairs)
    for other in (set, frozenset, deque):
        if issubclass(kind, other) and (length := other.__len__(value)) > samples:
            return list(itertools.islice(other.__iter__(value), samples)), length / samples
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
