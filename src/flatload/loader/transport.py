"""A batch's way from a worker to the main process.

The batch is pickled with its tensors and large arrays left out. Their memory is cut into *parts*, each sent once
however many views it has. A large part is a block, which the consumer gets as it is. Small parts travel together with
the pickle, in the message or in one block, and are copied out.
"""

import copyreg
import ctypes
import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload.containers.codec import reusing_dumps
from flatload.loader.batches import is_plain
from flatload.loader.blocks import BlockPool, Borrowed
from flatload.loader.layout import ARRAY, CPU, LARGE, SMALL_TENSOR, STORAGE, lay_out
from flatload.memory.segment import Segment

_IN_MESSAGE = 32 * 1024
_MOST_COPIED = 150  # Into new blocks. A packet holds 253 descriptors, and collating may have made blocks too.
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_decoding = threading.local()


def _leaf(position: int) -> Any:
    return _decoding.leaves[position]


class Wire(NamedTuple):
    """What the message says of a batch. It is sent as a plain tuple, which pickles faster."""

    rest: Any
    """The pickle and the small parts: a bytearray, or the number of the block that has them."""
    rest_size: int
    pickle_size: int
    parts: list[tuple[int | None, int, int]]
    """Block number (None if it is in the rest), offset and size."""
    leaves: list[tuple[Any, ...]]
    new_blocks: list[int]

    @property
    def size(self) -> int:
        return self.rest_size + sum(size for block, _, size in self.parts if block is not None)


class Encoder:
    """The worker's side."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._found: list[Any] = []
        # torch's own reducers still serve sparse and CUDA tensors and the like, and hand their storages to ours.
        table = dict(ForkingPickler(io.BytesIO()).dispatch_table)
        self._reduce_other_tensor = table[torch.Tensor]
        self._table: dict[type, Any] = table | {
            torch.Tensor: self._reduce_tensor,
            torch.UntypedStorage: self._reduce_storage,
            np.ndarray: self._reduce_array,
        }
        self._registered = -1

    def _leave_out(self, value: Any) -> tuple[Any, ...]:
        self._found.append(value)
        return _leaf, (len(self._found) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        return self._leave_out(tensor) if is_plain(tensor) else self._reduce_other_tensor(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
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

    def encode(self, batch: Any) -> tuple[Wire, list[Segment]]:
        """The wire form, and the descriptors of the blocks that the main process hasn't seen."""
        try:
            body = self._pickle(batch)
            spans, leaves = lay_out(self._found)
            return self._fill(body, spans, leaves)
        finally:
            self._found = []

    def _fill(self, body: bytes, spans: list[tuple[int, int]], leaves: list[Any]) -> tuple[Wire, list[Segment]]:
        new: list[Segment] = []
        new_blocks: list[int] = []

        def lend(address: int) -> int | None:
            loan = self._pool.lend(address, new)
            if loan and loan[1]:
                new_blocks.append(loan[0])
            return loan[0] if loan else None

        parts: list[tuple[int | None, int, int]] = []
        rest_size = len(body)
        for address, size in spans:
            block = lend(address) if size >= LARGE else None
            worth_a_block = block is None and size >= LARGE and len(new) < _MOST_COPIED
            if worth_a_block and (memory := self._pool.take(size)) is not None:
                ctypes.memmove(memory.ctypes.data, address, size)
                block = lend(memory.ctypes.data)
            parts.append((block, rest_size, size))
            rest_size += size if block is None else 0

        memory = self._pool.take(max(rest_size, LARGE)) if rest_size > _IN_MESSAGE else None
        rest: Any = bytearray(rest_size) if memory is None else memory
        start = ctypes.addressof(ctypes.c_char.from_buffer(rest))
        ctypes.memmove(start, body, len(body))
        for (address, size), (block, offset, _) in zip(spans, parts, strict=True):
            if block is None:
                ctypes.memmove(start + offset, address, size)
        return Wire(rest if memory is None else lend(start), rest_size, len(body), parts, leaves, new_blocks), new


def decode(wire: Wire, new: list[Segment], borrowed: Borrowed) -> Any:
    """The main process's side."""
    for number, segment in zip(wire.new_blocks, new, strict=True):
        borrowed.add(number, segment)
    rest: Any = borrowed.lease(wire.rest, wire.rest_size) if type(wire.rest) is int else wire.rest
    start = ctypes.addressof(ctypes.c_char.from_buffer(rest))
    parts: dict[int, torch.Tensor] = {}
    leaves: list[Any] = []
    for kind, number, *layout in wire.leaves:
        block, offset, size = wire.parts[number]
        if kind == SMALL_TENSOR:  # It is all of its part, and needs just one call to torch.
            leaves.append(torch.empty_strided(layout[1], layout[2], dtype=_DTYPES[layout[0]], device=CPU))
            ctypes.memmove(leaves[-1].data_ptr(), start + offset, size)
            continue
        if number not in parts and block is None:
            parts[number] = torch.empty(size, dtype=torch.uint8, device=CPU)
            ctypes.memmove(parts[number].data_ptr(), start + offset, size)
        elif number not in parts and block is not None:
            parts[number] = torch.from_numpy(borrowed.lease(block, size))
        leaves.append(_view_of(parts[number], kind, layout))
    borrowed.expect(len(parts) + 1)
    _decoding.leaves = leaves
    try:
        return pickle.loads(memoryview(rest)[: wire.pickle_size])
    finally:
        _decoding.leaves = None


def _view_of(part: torch.Tensor, kind: int, layout: list[Any]) -> Any:
    if kind == ARRAY:
        dtype, shape, strides = layout
        return np.ndarray(shape, dtype, part.numpy(), 0, strides)
    if kind == STORAGE:
        return part.untyped_storage()
    # Unlike view(), set_() makes a tensor that autograd doesn't regard as a view of another.
    return torch.empty(0, dtype=_DTYPES[layout[0]], device=CPU).set_(part.untyped_storage(), *layout[1:])
