"""The memory behind arrays and tensors, and which of it a loader delivered."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload._lifetime import WeakKeys
from flatload._signals import ordinary
from flatload.memory import pages
from flatload.objects.batches import weighted_arrays
from flatload.objects.sizes import spread

_WORTH_ASKING = 4 << 20
_PAGES_ASKED = 96
_MOST_PARTS = 64
_MOST_MARKS = 20_000


class ArrayBuffer(NamedTuple):
    address: int
    size: int
    shared: bool = False

    def resident(self) -> tuple[int, list[int]]:
        """Return the bytes that have been written to, and some addresses among them. Untouched pages cost nothing."""
        if self.size < _WORTH_ASKING or self.shared or not self.address:
            return self.size, [self.address + self.size // 2]
        addresses = [self.address + position for position in spread(self.size, _PAGES_ASKED)]
        flags = pages.page_flags("self", addresses)
        if flags is not None:
            pairs = zip(addresses, flags, strict=True)
            addresses = [address for address, flag in pairs if flag & pages.RESIDENT and not flag & pages.NOT_ANONYMOUS]
        return self.size * len(addresses) // _PAGES_ASKED, addresses


def storage_of(tensor: torch.Tensor) -> Any:
    """Return a tensor's storage, or None if it isn't in CPU memory. The object lives as long as the storage does."""
    try:
        return tensor.untyped_storage() if tensor.is_cpu else None
    except (ordinary(RuntimeError), NotImplementedError):  # Sparse tensors, and wrappers with no data of their own.
        return None


def buffer_of(value: Any) -> ArrayBuffer | None:
    """Return the data buffer that an array, storage or image owns, which the interpreter doesn't account for."""
    kind = type(value)
    try:
        if issubclass(kind, np.ndarray):
            return ArrayBuffer(value.__array_interface__["data"][0], value.nbytes) if value.base is None else None
        if issubclass(kind, torch.UntypedStorage):
            return ArrayBuffer(value.data_ptr(), value.nbytes(), value.is_shared())
    except ordinary(RuntimeError):  # A traced tensor's storage has no address.
        return None
    if kind.__name__ == "ImagingCore":  # Pillow's pixels, padded to four bytes if there are several bands.
        return ArrayBuffer(0, value.size[0] * value.size[1] * (1 if value.mode in ("1", "L", "P") else 4))
    return None


def covered_bytes(value: Any) -> int | None:
    """Return the bytes of its base that a tensor or a view covers. For anything else, return None."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return None if storage_of(value) is None else int(value.numel() * value.element_size())
    if issubclass(kind, np.ndarray) and value.base is not None:
        return int(value.nbytes)
    return None


def fingerprint(value: Any) -> int:
    """Return a checksum of a few of an array's values, or of a number or string."""
    kind = type(value)
    if issubclass(kind, torch.UntypedStorage):
        return zlib.crc32(bytes(value[position] for position in spread(value.nbytes(), 16)))
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.asarray(value).flat[spread(value.size, 16)].tobytes())
    if kind in (str, bytes):
        return zlib.crc32(ascii(value[-64:]).encode())
    return hash(value) if kind in (int, float) and value == value else 0


def _buffers(batch: Any) -> Iterator[tuple[Any, float]]:
    for array, weight in weighted_arrays(batch, glance=_MOST_PARTS):
        if issubclass(type(array), np.ndarray):
            yield array.base if type(array.base) is np.ndarray else array, weight
        elif (storage := storage_of(array)) is not None:
            yield storage, weight


def _bytes(array: Any) -> int:
    return int(array.nbytes if isinstance(array, np.ndarray) else array.nbytes())


class BatchTracker:
    """Holds weak references to the buffers of a sample of the delivered batches."""

    def __init__(self) -> None:
        self._alive = WeakKeys[None]()
        self.delivered = 0
        self._marked = 0

    def mark(self, batch: Any) -> int:
        """Start tracking a batch's buffers, and return its size in bytes."""
        arrays = {id(array): (array, weight) for array, weight in _buffers(batch)}
        if len(self._alive) < _MOST_MARKS:
            self._marked += 1
            for array, _ in arrays.values():
                self._alive.add(array)
        return int(sum(_bytes(array) * weight for array, weight in arrays.values()))

    def kept(self) -> int:
        """Estimate the bytes of delivered batches that are still alive, whatever holds them."""
        alive = list(self._alive)
        sizes = [_bytes(alive[i]) for i in spread(len(alive), 256)]
        # If only a few buffers are alive they are the current batch's, so don't scale them up.
        return int(sum(sizes) * max(len(alive) / 256, 1) * (self._factor() if len(alive) > _MOST_PARTS else 1))

    def _factor(self) -> float:
        return max(self.delivered / self._marked, 1)

    def weight(self, value: Any) -> float:
        """Return how many delivered buffers this one represents, or 0 if it isn't tracked."""
        return self._factor() if value in self._alive else 0.0
