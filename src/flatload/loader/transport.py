"""A batch's way from a worker to the main process.

The batch is pickled with its tensors and large arrays left out. Their memory is cut into *parts*, each sent once
however many views it has. A large part is a block, which the consumer gets as it is. Small parts travel together with
the pickle, in the message or in one block, and are copied out.
"""

import copyreg
import ctypes
import functools
import io
import math
import operator
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload import _torch
from flatload.loader.batches import is_plain
from flatload.loader.blocks import BlockPool, Borrowed, Bytes
from flatload.memory.segment import Segment

_LARGE = 64 * 1024
_IN_MESSAGE = 32 * 1024
_TENSOR, _SMALL_TENSOR, _STORAGE, _ARRAY = range(4)
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
_ARRAY_DTYPES = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefdFD"}
_form = operator.attrgetter("dtype", "shape", "strides")
_CPU = torch.device("cpu")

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
        self._thread = threading.get_ident()
        self._found: list[Any] = []
        self._file = io.BytesIO()
        # torch's own reducers still serve sparse and CUDA tensors and the like, and hand their storages to ours.
        table = dict(ForkingPickler(self._file).dispatch_table)
        self._reduce_other_tensor = table[torch.Tensor]
        self._table: dict[type, Any] = table | {
            torch.Tensor: self._reduce_tensor,
            torch.UntypedStorage: self._reduce_storage,
            np.ndarray: self._reduce_array,
        }
        self._registered = -1

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An empty tensor that will be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        # The dataset's own threads may collate too, and the pool has no lock.
        memory = self._pool.take(size) if size >= _LARGE and threading.get_ident() == self._thread else None
        if memory is None:
            return torch.empty(shape, dtype=dtype, device=_CPU)
        return torch.empty(0, dtype=dtype, device=_CPU).set_(_as_storage(memory)).resize_(shape)

    def serve_default_collate(self) -> None:
        """Have `default_collate` stack into blocks, whoever calls it. The rules for everything else stay torch's."""

        @functools.wraps(_torch.stack_tensors)
        def stack(batch: Any, **options: Any) -> Any:
            first = batch[0]
            if not first.is_cpu or first.layout != torch.strided or first.is_nested or first.is_quantized:
                return _torch.stack_tensors(batch, **options)
            return torch.stack(batch, 0, out=self.allocate((len(batch), *first.shape), first.dtype))

        def stack_arrays(batch: Any, **options: Any) -> Any:
            """torch first makes a tensor of each array, which costs more than the copying does when they are small."""
            first = batch[0]
            ordinary = first.ndim and first.dtype in _ARRAY_DTYPES and first.flags.c_contiguous
            if not ordinary or set(map(type, batch)) != {np.ndarray} or len(set(map(_form, batch))) > 1:
                return _torch.stack_arrays(batch, **options)
            stacked = self.allocate((len(batch), *first.shape), _ARRAY_DTYPES[first.dtype])
            np.concatenate(batch, out=stacked.numpy().reshape(len(batch) * len(first), *first.shape[1:]))
            return stacked

        if _torch.collate_functions.get(torch.Tensor) is _torch.stack_tensors:
            _torch.collate_functions[torch.Tensor] = stack
            if _torch.collate_functions.get(np.ndarray) is _torch.stack_arrays:
                _torch.collate_functions[np.ndarray] = stack_arrays

    def _leave_out(self, value: Any) -> tuple[Any, ...]:
        self._found.append(value)
        return _leaf, (len(self._found) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        return self._leave_out(tensor) if is_plain(tensor) else self._reduce_other_tensor(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        return self._leave_out(storage if storage.device.type == "cpu" else storage.cpu())

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes < _LARGE or array.dtype.kind not in "biufc" or not array.dtype.isnative:
            return array.__reduce__()
        return self._leave_out(array if array.flags.forc else np.ascontiguousarray(array))

    def _pickle(self, batch: Any) -> bytes:
        if self._registered != len(copyreg.dispatch_table):  # The dataset may import a library that registers types.
            self._registered = len(copyreg.dispatch_table)
            self._pickler = pickle.Pickler(self._file, 4)
            self._pickler.dispatch_table = {**ForkingPickler(self._file).dispatch_table, **self._table}
        try:
            self._pickler.dump(batch)
            return self._file.getvalue()
        finally:
            self._pickler.clear_memo()
            self._file.seek(0)
            self._file.truncate()

    def encode(self, batch: Any) -> tuple[Wire, list[Segment]]:
        """The wire form, and the descriptors of the blocks that the main process hasn't seen."""
        try:
            body = self._pickle(batch)
            spans, leaves = _lay_out(self._found)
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
            block = lend(address) if size >= _LARGE else None
            if block is None and size >= _LARGE and len(new) < 150 and (memory := self._pool.take(size)) is not None:
                ctypes.memmove(memory.ctypes.data, address, size)
                block = lend(memory.ctypes.data)
            parts.append((block, rest_size, size))
            rest_size += size if block is None else 0

        memory = self._pool.take(max(rest_size, _LARGE)) if rest_size > _IN_MESSAGE else None
        rest: Any = bytearray(rest_size) if memory is None else memory
        start = ctypes.addressof(ctypes.c_char.from_buffer(rest))
        ctypes.memmove(start, body, len(body))
        for (address, size), (block, offset, _) in zip(spans, parts, strict=True):
            if block is None:
                ctypes.memmove(start + offset, address, size)
        return Wire(rest if memory is None else lend(start), rest_size, len(body), parts, leaves, new_blocks), new


def _lay_out(found: list[Any]) -> tuple[list[tuple[int, int]], list[Any]]:
    """Each part's address and size, and how to make each leaf from its part. The addresses hold while `found` does."""
    spans: list[tuple[int, int]] = []
    leaves: list[Any] = [None] * len(found)
    sharing: dict[int, tuple[Any, list[int]]] = {}
    for position, value in enumerate(found):
        if type(value) is np.ndarray:
            leaves[position] = _ARRAY, len(spans), value.dtype, value.shape, value.strides
            spans.append((value.ctypes.data, value.nbytes))
        else:
            storage = value.untyped_storage() if type(value) is torch.Tensor else value
            sharing.setdefault(id(storage), (storage, []))[1].append(position)

    for storage, positions in sharing.values():
        size = storage.nbytes()
        only = found[positions[0]]
        if (
            size < _LARGE
            and len(positions) == 1
            and only is not storage
            and only.nbytes == size
            and only.is_contiguous()
        ):
            leaves[positions[0]] = _SMALL_TENSOR, len(spans), str(only.dtype), tuple(only.shape), only.stride()
            spans.append((storage.data_ptr(), size))
            continue
        whole = size < 4096 or size <= 2 * sum(_size(found[position]) for position in positions)
        for start, stop, views in [(0, size, positions)] if whole else _runs(found, positions):
            address = storage.data_ptr() + start
            if len(views) == 1 and stop - start > 4 * _size(found[views[0]]) + _LARGE:
                # A column of a large table: nearly all that it spans belongs to other samples.
                dense = found[views[0]] = found[views[0]].clone(memory_format=torch.contiguous_format)
                address, start, stop = dense.data_ptr(), 0, dense.nbytes
            for position in views:
                view = found[position]
                if type(view) is torch.Tensor:
                    offset = max(view.storage_offset() - start // view.itemsize, 0)
                    leaves[position] = _TENSOR, len(spans), str(view.dtype), offset, tuple(view.shape), view.stride()
                else:
                    leaves[position] = _STORAGE, len(spans)
            spans.append((address, stop - start))
    return spans, leaves


def _size(view: Any) -> int:
    return int(view.nbytes if type(view) is torch.Tensor else view.nbytes())


def _runs(found: list[Any], positions: list[int]) -> list[tuple[int, int, list[int]]]:
    """The stretches of a storage that tensors cover, such as a few rows of the dataset's one big tensor."""
    runs: list[tuple[int, int, list[int]]] = []
    for position in sorted(positions, key=lambda position: found[position].storage_offset() * found[position].itemsize):
        view = found[position]
        if not view.numel():
            runs.insert(0, (1 << 62, 1 << 62, [position]))
            continue
        start = view.storage_offset() * view.itemsize
        last = sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
        stop = start + (last + 1) * view.itemsize
        if runs and runs[-1][0] <= start < runs[-1][1]:
            runs[-1][2].append(position)
            runs[-1] = runs[-1][0], max(runs[-1][1], stop), runs[-1][2]
        else:
            runs.append((start - start % 16, stop, [position]))
    return runs


def _as_storage(memory: Bytes) -> torch.UntypedStorage:
    return torch.from_numpy(memory).untyped_storage()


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
        if kind == _SMALL_TENSOR:  # It is all of its part, and needs just one call to torch.
            leaves.append(torch.empty_strided(layout[1], layout[2], dtype=_DTYPES[layout[0]], device=_CPU))
            ctypes.memmove(leaves[-1].data_ptr(), start + offset, size)
            continue
        if number not in parts and block is None:
            parts[number] = torch.empty(size, dtype=torch.uint8, device=_CPU)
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
    if kind == _ARRAY:
        dtype, shape, strides = layout
        return np.ndarray(shape, dtype, part.numpy(), 0, strides)
    if kind == _STORAGE:
        return part.untyped_storage()
    # Unlike view(), set_() makes a tensor that autograd doesn't regard as a view of another.
    return torch.empty(0, dtype=_DTYPES[layout[0]], device=_CPU).set_(part.untyped_storage(), *layout[1:])
