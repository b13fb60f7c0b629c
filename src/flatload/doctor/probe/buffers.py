"""The memory behind arrays and tensors, and which of it a loader delivered."""

import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload.doctor import pages
from flatload.objects.walk import ATOMS, instance_dict

_WORTH_ASKING = 4 << 20
_PAGES_ASKED = 96
_MOST_PARTS = 64
_MOST_MARKS = 20_000
_GOLDEN = 0.6180339887498949


def spread(length: int, count: int, offset: float = 0.0) -> list[int]:
    """Positions that cover a range evenly, and fall in step with no pattern in the data."""
    if length <= count:
        return list(range(length))
    return [int((i + (offset + i * _GOLDEN) % 1) * length / count) for i in range(count)]


class Buffer(NamedTuple):
    address: int
    size: int
    shared: bool = False

    def resident(self) -> tuple[int, list[int]]:
        """How much has been written to, and addresses in that part. An untouched allocation costs nothing."""
        if self.size < _WORTH_ASKING or self.shared or not self.address:
            return self.size, [self.address + self.size // 2]
        addresses = [self.address + position for position in spread(self.size, _PAGES_ASKED)]
        flags = pages.page_flags("self", addresses)
        if flags is not None:
            pairs = zip(addresses, flags, strict=True)
            addresses = [address for address, flag in pairs if flag & pages.RESIDENT and not flag & pages.NOT_ANONYMOUS]
        return self.size * len(addresses) // _PAGES_ASKED, addresses


def storage_of(tensor: torch.Tensor) -> Any:
    """None unless it is in this machine's memory. Its Python object lives as long as the storage does."""
    try:
        return tensor.untyped_storage() if tensor.is_cpu else None
    except (RuntimeError, NotImplementedError):  # Sparse tensors, and wrappers with no data of their own.
        return None


def buffer_of(value: Any) -> Buffer | None:
    """The memory that this object owns, outside what the interpreter accounts for."""
    kind = type(value)
    try:
        if issubclass(kind, np.ndarray):
            return Buffer(value.__array_interface__["data"][0], value.nbytes) if value.base is None else None
        if issubclass(kind, torch.UntypedStorage):
            return Buffer(value.data_ptr(), value.nbytes(), value.is_shared())
    except RuntimeError:  # A traced tensor's storage has no address.
        return None
    if kind.__name__ == "ImagingCore":  # Pillow's pixels, padded to four bytes if there are several bands.
        return Buffer(0, value.size[0] * value.size[1] * (1 if value.mode in ("1", "L", "P") else 4))
    return None


def fingerprint(value: Any) -> int:
    """A checksum of a few of an array's values, or of an atom."""
    kind = type(value)
    if issubclass(kind, torch.UntypedStorage):
        return zlib.crc32(bytes(value[position] for position in spread(value.nbytes(), 16)))
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.asarray(value).flat[spread(value.size, 16)].tobytes())
    if kind in (str, bytes):
        return zlib.crc32(ascii(value[-64:]).encode())
    return hash(value) if kind in (int, float) and value == value else 0


def _arrays(batch: Any, weight: float = 1.0, depth: int = 0) -> Iterator[tuple[Any, float]]:
    kind = type(batch)
    if issubclass(kind, torch.Tensor):
        if (storage := storage_of(batch)) is not None:
            yield storage, weight
    elif issubclass(kind, np.ndarray):
        yield batch.base if type(batch.base) is np.ndarray else batch, weight
    elif kind not in ATOMS and depth < 4:
        if issubclass(kind, list | tuple):
            parts = batch
        else:
            parts = list(dict.values(batch if issubclass(kind, dict) else instance_dict(batch)))
        for part in parts[:_MOST_PARTS]:
            yield from _arrays(part, weight * max(len(parts) / _MOST_PARTS, 1), depth + 1)


def _bytes(array: Any) -> int:
    return int(array.nbytes if isinstance(array, np.ndarray) else array.nbytes())


class Marks:
    """Remembers, without keeping them, the buffers of some of the batches that were delivered."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.delivered = 0
        self._marked = 0

    def mark(self, batch: Any) -> int:
        """Returns the batch's size."""
        arrays = {id(array): (array, weight) for array, weight in _arrays(batch)}
        if len(self._alive) < _MOST_MARKS:
            self._marked += 1
            self._alive.update({key: array for key, (array, _) in arrays.items()})
        return int(sum(_bytes(array) * weight for array, weight in arrays.values()))

    def kept(self) -> int:
        """About how much of what was delivered is still alive, whatever holds it."""
        alive = self._alive.valuerefs()
        sizes = [_bytes(array) for i in spread(len(alive), 256) if (array := alive[i]()) is not None]
        # A few that are alive are the current batch, and stand for no others.
        return int(sum(sizes) * max(len(alive) / 256, 1) * (self._factor() if len(alive) > _MOST_PARTS else 1))

    def _factor(self) -> float:
        return max(self.delivered / self._marked, 1)

    def weight(self, value: Any) -> float:
        """How many delivered buffers this one stands for: 0 if it isn't marked."""
        return self._factor() if id(value) in self._alive else 0.0
