"""Estimating the memory that one object holds, with the buffers, batches and descriptors among it."""

import sys
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload._atoms import ATOMS
from flatload._signals import ordinary
from flatload.doctor.probe.heap.buffers import BatchTracker, buffer_of, covered_bytes, fingerprint, storage_of
from flatload.doctor.probe.heap.handles import holds_descriptor, traits
from flatload.memory.pages import PAGE
from flatload.objects.sizes import Contents, Part, SampledWalk, contents

_DEEPEST = 12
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
    natives: float = 0.0
    readers: float = 0.0
    native: str = ""
    fingerprint: int = 0
    graphs: list[tuple[Any, float]] = field(default_factory=list)
    """Autograd nodes, each with the number of tensors that it represents."""
    addresses: list[tuple[int, float]] = field(default_factory=list)
    """Sampled addresses, each with the bytes that it represents."""


@dataclass
class SizeEstimator(SampledWalk):
    tracker: BatchTracker | None = None
    detailed: bool = False
    """Whether to take addresses and a fingerprint."""
    _result: SizeEstimate = field(default_factory=SizeEstimate)
    _viewed: set[int] = field(default_factory=set)
    """The ids of storages reached through a view. The view's hidden base tensor is one more user of each."""
    _bases: set[int] = field(default_factory=set)
    """The ids of objects reached as the data behind a tensor or view."""

    def estimate(self, root: Any, *, alone: bool = False) -> SizeEstimate:
        """Estimate what `root` holds. With `alone`, leave out widely shared objects, which would outlive it."""
        result = self._result = SizeEstimate()
        self._walk([Part(root, references=alone)], _DEEPEST, _LEAST_SHARE * alone)
        self._result = SizeEstimate()  # The result refers to the program's autograd nodes.
        return result

    def _sharers(self, part: Part) -> int:
        if type(part.value) is torch.UntypedStorage:
            return _torch.storage_users(part.value) - 1 - (id(part.value) in self._viewed)  # One is its Python object.
        return part.holders()

    def _measure(self, part: Part, samples: int) -> Contents:
        value, count, result = part.value, part.count, self._result
        if type(value) in ATOMS and not self.detailed and id(value) not in self._bases:
            result.size += _shallow_size(value) * count
            return (), 1.0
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
        return parts, factor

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
        if (known := traits(kind)).native:
            result.natives, result.readers = result.natives + count, result.readers + count * known.is_wrapper
            result.native = known.native if known.is_wrapper else result.native or known.native
        if self.detailed:
            result.fingerprint = (result.fingerprint + fingerprint(value)) % 2**32
            # Reading a long string or an array writes only to the page that its header is in.
            result.addresses.append((id(value), (_HEADER if buffer else min(size, PAGE)) * count))
            if buffer and buffer.address and not buffer.shared:
                result.addresses += [(address, size * count / len(addresses)) for address in addresses]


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


def _parts(value: Any, samples: int, offset: float) -> Contents:
    """A tensor or a view holds the data behind it."""
    if issubclass(type(value), torch.Tensor):
        return ([] if (storage := storage_of(value)) is None else [storage]), 1.0
    if issubclass(type(value), np.ndarray) and value.base is not None:
        return [value.base], 1.0
    return ((), 1.0) if traits(type(value)).is_wrapper else contents(value, samples, offset)
