"""Small tensors that the training process and its workers share, many to one piece of shared memory.

torch moves each tensor that it sends to a worker into shared memory, so that either side sees the other's writes. That
takes a descriptor and a page for each. A slab has the same effect for thousands of them.
"""

import os
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload._lifetime import WeakKeys
from flatload.ipc.pickler import is_bare, is_dense
from flatload.memory.segment import Segment, round_up

_LARGE_TENSOR = 8192
_SLAB_BYTES = 64 << 20  # A page takes memory only once it is written.
_ALIGNMENT = 16


class Slab(np.ndarray[Any, Any]):
    """The tensors in it keep it alive."""

    segment: Segment
    name: int
    address: int

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _open, (self.segment, self.name)


_slabs = WeakKeys[None]()


def _open(segment: Segment, name: int) -> Slab:
    slab = segment.map().array().view(Slab)
    slab.segment, slab.name, slab.address = segment, name, slab.ctypes.data
    _slabs.add(slab)
    return slab


def _tensor_in(name: int, offset: int, dtype: torch.dtype, shape: tuple[int, ...], count: int) -> torch.Tensor:
    """It has a storage of its own, so saving or copying it doesn't take the whole slab."""
    slab = next(slab for slab in _slabs if slab.name == name)
    return torch.frombuffer(slab, dtype=dtype, count=count, offset=offset).resize_(shape)


def _storage_in(name: int, offset: int, size: int) -> torch.UntypedStorage:
    return _tensor_in(name, offset, torch.uint8, (size,), size).untyped_storage()


def _slab_at(address: int) -> Slab | None:
    return next((slab for slab in _slabs if 0 <= address - slab.address < slab.size), None)


def _is_whole(tensor: torch.Tensor) -> bool:
    simple = is_dense(tensor) and is_bare(tensor) and tensor.is_contiguous()
    return simple and not (tensor.is_conj() or tensor.is_neg()) and tensor.nbytes == tensor.untyped_storage().nbytes()


def fits(tensor: torch.Tensor) -> bool:
    """Whether a tensor is in a slab, or is small and could move to one without leaving a view behind."""
    if not _is_whole(tensor) or tensor.nbytes >= _LARGE_TENSOR or (storage := tensor.untyped_storage()).is_shared():
        return False
    # Two users are the tensor and the storage's Python object.
    return _torch.storage_users(storage) <= 2 or _slab_at(tensor.data_ptr()) is not None


class SlabReducer:
    """Reduces tensors and storages to their places in slabs. Whoever loads one must have loaded its slab."""

    def __init__(self, *, moves: bool) -> None:
        """With `moves`, a tensor that fits is moved into a slab first."""
        self.used: dict[int, Slab] = {}
        self._moves = moves
        self._filling: Slab | None = None
        self._filled = _SLAB_BYTES

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """It returns None for a tensor that isn't the whole of a storage in a slab."""
        if not fits(tensor):
            return None
        if self._moves and tensor.nbytes and _slab_at(tensor.data_ptr()) is None:
            self._move(tensor)
        place = self._place(tensor.data_ptr())
        return place and (_tensor_in, (*place, tensor.dtype, tuple(tensor.shape), tensor.numel()))

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        place = self._place(storage.data_ptr())
        return place and (_storage_in, (*place, storage.nbytes()))

    def _place(self, address: int) -> tuple[int, int] | None:
        if (slab := _slab_at(address)) is None:
            return None
        self.used[slab.name] = slab
        return slab.name, address - slab.address

    def _move(self, tensor: torch.Tensor) -> None:
        if self._filling is None or self._filled + tensor.nbytes > _SLAB_BYTES:
            self._filling = _open(Segment.create("tensors", _SLAB_BYTES), int.from_bytes(os.urandom(8)))
            self._filled = 0
        with torch.inference_mode(tensor.is_inference()):
            moved = _tensor_in(self._filling.name, self._filled, tensor.dtype, tuple(tensor.shape), tensor.numel())
            tensor.data = moved.copy_(tensor)
        self._filled += round_up(tensor.nbytes, _ALIGNMENT)
