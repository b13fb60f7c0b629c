"""Encoding any picklable value as contiguous bytes, with the elements of arrays and tensors stored raw.

    a zero | count | start and end of the pickle and of each buffer | the pickle | buffer | buffer ...

A value without such buffers is just its pickle, which never starts with a zero. A hit copies the bytes once, and a
large value's larger arrays and tensors are views of that copy.
"""

import io
import pickle
import struct
import sys
from typing import Any

import numpy as np

from flatload._errors import BadTypeError
from flatload._signals import ordinary
from flatload.cache.storage.space import Bytes
from flatload.ipc.pickler import PROTOCOL, CompactPickler, is_dense
from flatload.memory.segment import round_up

_ALIGNMENT = 16
_PAIR = struct.Struct("qq")


class _ValuePickler(CompactPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.dtype.hasobject or value.dtype.kind == "T" or not value.itemsize:
                return super().reducer_override(value)
            order = _memory_order(value.strides)
            dense = np.ascontiguousarray(value.transpose(order))
            dtype = value.dtype.char if value.dtype.isbuiltin == 1 else value.dtype  # A code unpickles faster.
            buffer = _buffer(dense.reshape(-1).view(np.uint8))
            return np.ndarray, (value.shape, dtype, buffer, 0, _strides(value.shape, order, value.itemsize))
        torch = sys.modules.get("torch")  # If it isn't imported, no tensor exists.
        if torch is not None and type(value) is torch.Tensor and _is_plain(value):
            order = _memory_order(value.stride())
            dense = value.resolve_conj().resolve_neg().permute(order).contiguous()
            elements = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
            shape = tuple(value.shape)
            # Through DLPack, since `numpy()` would mark the caller's storage as one that can't be resized.
            return _tensor, (value.dtype, shape, _strides(shape, order, 1), _buffer(np.from_dlpack(elements)))
        return super().reducer_override(value)


def _is_plain(tensor: Any) -> bool:
    return is_dense(tensor) and not tensor.requires_grad and not vars(tensor) and tensor.numel() > 0


def _memory_order(strides: tuple[int, ...]) -> list[int]:
    """Sort the axes from outermost to innermost. The cache keeps this layout, since it can change results."""
    axes = list(range(len(strides)))
    return axes if 0 in strides else sorted(axes, key=lambda axis: -abs(strides[axis]))


def _buffer(elements: Any) -> pickle.PickleBuffer:
    # Pickle would hand a read-only buffer back read-only.
    return pickle.PickleBuffer(elements if elements.flags.writeable else elements.copy())


def _strides(shape: tuple[int, ...], order: list[int], step: int) -> list[int]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def _tensor(dtype: Any, shape: tuple[int, ...], strides: list[int], buffer: Any) -> Any:
    # Unpickling the dtype has imported torch.
    return sys.modules["torch"].frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


class PickledValue:
    """A value that has just been computed, pickled but not yet copied."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            _ValuePickler(file, PROTOCOL, buffer_callback=buffers.append).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, ordinary(ValueError), ordinary(RuntimeError)) as error:
            raise BadTypeError(
                f"A {type(value).__name__} can't be cached, because it can't be pickled: {error}. "
                f"Cache plain data, and make such objects from it afterwards."
            ) from error
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        self._parts: list[tuple[int, int, memoryview]] = []
        self.size = _PAIR.size * (1 + len(parts)) if buffers else 0
        for part in parts:
            self._parts.append((self.size, self.size + len(part), part))
            self.size += round_up(len(part), _ALIGNMENT)
        self.value = value
        self._data: Bytes | None = None

    def data(self) -> Bytes:
        if self._data is None:
            data = np.zeros(self.size, np.uint8)
            if len(self._parts) > 1:
                pairs = [(0, len(self._parts)), *(part[:2] for part in self._parts)]
                data.view(np.int64).reshape(-1, 2)[: len(pairs)] = pairs
            for start, end, part in self._parts:
                data.data[start:end] = part
            self._data = data
        return self._data

    @property
    def is_packed(self) -> bool:
        return self._data is not None


def unpack(data: Any) -> Any:
    """Decode a value from bytes, or from an array that the value may keep."""
    if data[0]:
        return pickle.loads(data)
    view = memoryview(data)
    _, count = _PAIR.unpack_from(view)
    pickled, *parts = [view[start:end] for start, end in _PAIR.iter_unpack(view[_PAIR.size : _PAIR.size * (1 + count)])]
    # Copy the small buffers, or keeping a sample's label would keep its image alive too.
    buffers = [bytearray(part) if view.readonly or len(part) * 4 <= len(view) else part for part in parts]
    return pickle.loads(pickled, buffers=buffers)
