"""Encoding a batch in a worker, and decoding it in the training process.

The batch is pickled, and a small tensor that fills its storage is pickled as its bytes. Other tensors and large arrays
are left out. Their memory is cut into *parts*, each sent once however many views it has. A large part is a block, which
the consumer gets without a copy. Small parts follow the pickle, and are copied out.
"""

import copyreg
import ctypes
import io
import operator
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload import _torch
from flatload.ipc.pickler import reusing_dumps
from flatload.loader.fetch.batches import is_plain
from flatload.loader.transport.blocks import BlockPool, BorrowedBlocks
from flatload.loader.transport.layout import ARRAY, CPU, DTYPES, LARGE, STORAGE, Span, lay_out
from flatload.memory.segment import Segment

_IN_MESSAGE = 32 * 1024  # The most bytes that are sent inside a reply. A longer pickle travels in a block.
_TINY = 1024  # Pickling copies a tensor several times, which up to this size costs less than making it a part.
_MOST_COPIED = 150  # The most new blocks that one batch copies parts to, since each holds a descriptor.
_decoding = threading.local()


def _leaf(position: int) -> Any:
    return _decoding.leaves[position]


def _small_tensor(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], data: bytes) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=CPU)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _tensor_over(storage: torch.UntypedStorage, dtype: str, *layout: Any) -> torch.Tensor:
    # Unlike view(), set_() makes a tensor that autograd doesn't regard as a view of another.
    return torch.empty(0, dtype=DTYPES[dtype], device=CPU).set_(storage, *layout)


class EncodedBatch(NamedTuple):
    """A batch as it appears in a reply. It is sent as a plain tuple, which pickles faster."""

    rest: Any
    """The pickle and the small parts: their bytes, or the number of the block that has them."""
    rest_size: int
    pickle_size: int
    parts: list[tuple[int | None, int, int]]
    """For each part: its block number (None if it is in `rest`), offset and size."""
    leaves: list[tuple[Any, ...]]
    new_blocks: dict[int, Segment]
    """The blocks that the training process hasn't seen yet, by number."""

    @property
    def size(self) -> int:
        return self.rest_size + sum(size for block, _, size in self.parts if block is not None)


class BatchEncoder:
    """Turns a worker's batches into messages."""

    def __init__(self, pool: BlockPool) -> None:
        self.has_lent_device_memory = False
        self._pool = pool
        self._found: list[Any] = []
        self._carriers: dict[int, torch.Tensor | None] = {}
        """For each storage so far: the tensor that carries its bytes in the pickle, or None if it was left out."""
        self._room = _IN_MESSAGE
        # torch's reducers still handle sparse, CUDA and other special tensors, and pass their storages to ours.
        table = dict(ForkingPickler(io.BytesIO()).dispatch_table)
        self._reduce_by_torch = table[torch.Tensor]
        self._table: dict[type, Any] = table | {
            torch.Tensor: self._reduce_tensor,
            torch.nn.Parameter: self._reduce_other_tensor,
            torch.UntypedStorage: self._reduce_storage,
            np.ndarray: self._reduce_array,
        }
        self._registered = -1

    def _leave_out(self, value: Any) -> tuple[Any, ...]:
        self._found.append(value)
        return _leaf, (len(self._found) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not is_plain(tensor):
            return self._reduce_other_tensor(tensor)
        storage, size = tensor.untyped_storage(), tensor.nbytes
        is_small = 0 < size == storage.nbytes() <= max(self._room, _TINY) and tensor.is_contiguous()
        carrier = self._carriers.setdefault(_torch.storage_identity(storage), tensor if is_small else None)
        if carrier is None:
            return self._leave_out(tensor)
        dtype, shape, strides = str(tensor.dtype), (*tensor.shape,), tensor.stride()
        if carrier is not tensor:
            return _tensor_over, (storage, dtype, tensor.storage_offset(), shape, strides)
        self._room -= size
        return _small_tensor, (dtype, shape, strides, ctypes.string_at(storage.data_ptr(), size))

    def _reduce_other_tensor(self, tensor: torch.Tensor) -> Any:
        self.has_lent_device_memory |= not tensor.is_cpu
        return self._reduce_by_torch(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if (carrier := self._carriers.setdefault(_torch.storage_identity(storage), None)) is not None:
            return operator.methodcaller("untyped_storage"), (carrier,)
        return self._leave_out(storage if storage.device.type == "cpu" else storage.cpu())

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes < LARGE or array.dtype.kind not in "biufc" or not array.dtype.isnative:
            return array.__reduce__()
        return self._leave_out(array if array.flags.forc else np.ascontiguousarray(array))

    def _pickler(self, file: io.BytesIO) -> pickle.Pickler:
        pickler = pickle.Pickler(file, 4)
        pickler.dispatch_table = {**ForkingPickler(file).dispatch_table, **self._table}
        return pickler

    def _pickle(self, batch: Any) -> bytes:
        if self._registered != len(copyreg.dispatch_table):  # The dataset may import a library that registers types.
            self._registered = len(copyreg.dispatch_table)
            self._dumps = reusing_dumps(self._pickler)
        return self._dumps(batch)

    def encode(self, batch: Any) -> EncodedBatch:
        try:
            body = self._pickle(batch)
            if not self._found and len(body) <= _IN_MESSAGE:
                return EncodedBatch(body, len(body), len(body), [], [], {})
            return self._fill(body, *lay_out(self._found))
        finally:
            self._found, self._carriers, self._room = [], {}, _IN_MESSAGE

    def _fill(self, body: bytes, spans: list[Span], leaves: list[Any]) -> EncodedBatch:
        new: dict[int, Segment] = {}
        parts: list[tuple[int | None, int, int]] = []
        rest_size = len(body)
        for address, size, storage in spans:
            in_place = size >= LARGE and storage is not None and self._pool.has_allocated(storage)
            block = self._pool.lend(address, new) if in_place else None
            worth_a_block = block is None and size >= LARGE and len(new) < _MOST_COPIED
            if worth_a_block and (memory := self._pool.take(size)) is not None:
                ctypes.memmove(memory.ctypes.data, address, size)
                block = self._pool.lend(memory.ctypes.data, new)
            parts.append((block, rest_size, size))
            rest_size += size if block is None else 0

        memory = self._pool.take(max(rest_size, LARGE)) if rest_size > _IN_MESSAGE else None
        rest: Any = bytearray(rest_size) if memory is None else memory
        start = ctypes.addressof(ctypes.c_char.from_buffer(rest))
        ctypes.memmove(start, body, len(body))
        for (address, size, _), (block, offset, _) in zip(spans, parts, strict=True):
            if block is None:
                ctypes.memmove(start + offset, address, size)
        carrier = rest if memory is None else self._pool.lend(start, new)
        return EncodedBatch(carrier, rest_size, len(body), parts, leaves, new)


def decode(encoded: EncodedBatch, borrowed: BorrowedBlocks) -> Any:
    """Rebuild a batch in the training process."""
    if type(encoded.rest) is bytes:  # It is only a pickle.
        return pickle.loads(encoded.rest)
    for number, segment in encoded.new_blocks.items():
        borrowed.add(number, segment)
    rest: Any = borrowed.lease(encoded.rest, encoded.rest_size) if type(encoded.rest) is int else encoded.rest
    start = ctypes.addressof(ctypes.c_char.from_buffer(rest))
    parts: dict[int, torch.Tensor] = {}
    leaves: list[Any] = []
    for kind, number, *layout in encoded.leaves:
        block, offset, size = encoded.parts[number]
        if number not in parts and block is None:
            parts[number] = torch.empty(size, dtype=torch.uint8, device=CPU)
            ctypes.memmove(parts[number].data_ptr(), start + offset, size)
        elif number not in parts and block is not None:
            parts[number] = torch.from_numpy(borrowed.lease(block, size))
        leaves.append(_view_of(parts[number], kind, layout))
    borrowed.expect(len(parts) + 1)
    _decoding.leaves = leaves
    try:
        return pickle.loads(memoryview(rest)[: encoded.pickle_size])
    finally:
        _decoding.leaves = None


def _view_of(part: torch.Tensor, kind: int, layout: list[Any]) -> Any:
    if kind == ARRAY:
        dtype, shape, strides = layout
        return np.ndarray(shape, dtype, part.numpy(), 0, strides)
    if kind == STORAGE:
        return part.untyped_storage()
    return _tensor_over(part.untyped_storage(), *layout)
