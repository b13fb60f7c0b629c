"""The memory behind arrays and tensors."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload._signals import ordinary
from flatload.memory import pages
from flatload.objects.sizes import spread

_WORTH_ASKING = 4 << 20
_PAGES_ASKED = 96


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
