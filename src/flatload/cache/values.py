"""Encoding any picklable value as contiguous bytes, with the elements of arrays and tensors stored raw.

    count | length of the pickle and of each buffer | the pickle | buffer | buffer ...

A hit copies the bytes once, and the value's larger arrays and tensors are views of that copy.
"""

import io
import pickle
import struct
import sys
from typing import Any

import numpy as np

from flatload._errors import BadTypeError
from flatload.cache.space import Bytes
from flatload.ipc.pickler import PROTOCOL, CompactPickler, is_dense
from flatload.memory.segment import round_up

_ALIGNMENT = 16


class _ValuePickler(CompactPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.dtype.hasobject or value.dtype.kind == "T" or not value.itemsize:
                return super().reducer_override(value)
            order = _memory_order(value.strides)
            dense = np.ascontiguousarray(value.transpose(order))
            dtype = value.dtype.char if value.dtype.isbuiltin == 1 else value.dtype  # A code unpickles faster.
            return _array, (dtype, value.shape, order, _buffer(dense.reshape(-1).view(np.uint8)))
        torch = sys.modules.get("torch")  # If it isn't imported, no tensor exists.
        if torch is not None and type(value) is torch.Tensor and _is_plain(value):
            order = _memory_order(value.stride())
            dense = value.resolve_conj().resolve_neg().permute(order).contiguous()
            elements = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
            # Through DLPack, since `numpy()` would mark the caller's storage as one that can't be resized.
            return _tensor, (value.dtype, tuple(value.shape), order, _buffer(np.from_dlpack(elements)))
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


def _array(code: Any, shape: tuple[int, ...], order: list[int], buffer: Any) -> Any:
    dtype = np.dtype(code)
    return np.ndarray(shape, dtype, buffer, 0, _strides(shape, order, dtype.itemsize))


def _tensor(dtype: Any, shape: tuple[int, ...], order: list[int], buffer: Any) -> Any:
    # Unpickling the dtype has imported torch.
    return sys.modules["torch"].frombuffer(buffer, dtype=dtype).as_strided(shape, _strides(shape, order, 1))


class PickledValue:
    """A value that has just been computed, pickled but not yet copied."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            _ValuePickler(file, PROTOCOL, buffer_callback=buffers.append).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise BadTypeError(
                f"A {type(value).__name__} can't be cached, because it can't be pickled: {error}. "
                f"Cache plain data, and make such objects from it afterwards."
            ) from error
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        self._parts = [memoryview(struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts))), *parts]
        self.value = value
        self._data: Bytes | None = None
        self.size = sum(round_up(len(part), _ALIGNMENT) for part in self._parts)

    def data(self) -> Bytes:
        if self._data is None:
            data, start = np.zeros(self.size, np.uint8), 0
            for part in self._parts:
                data.data[start : start + len(part)] = part
                start += round_up(len(part), _ALIGNMENT)
            self._data = data
        return self._data

    @property
    def is_packed(self) -> bool:
        return self._data is not None


def unpack(data: Bytes) -> Any:
    view = data.data
    (count,) = struct.unpack_from("q", view)
    start, parts = round_up(8 + 8 * count, _ALIGNMENT), []
    for length in struct.unpack_from(f"{count}q", view, 8):
        parts.append(view[start : start + length])
        start += round_up(length, _ALIGNMENT)
    # Copy the small buffers, or keeping a sample's label would keep its image alive too.
    buffers = [part if len(part) * 4 > len(view) else bytearray(part) for part in parts[1:]]
    return pickle.loads(parts[0], buffers=buffers)
