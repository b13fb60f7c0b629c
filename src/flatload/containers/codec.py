"""Turning a run of items into bytes, so that each comes back with its exact type.

Saved containers hold these chunks and refer to `rebuild_tensor` by name: a change to either needs a new format version.
"""

import copyreg
import ctypes
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatload._errors import BadTypeError

PROTOCOL = 5
PICKLED = "pickle"
TEXT = "str"
SCALAR_TYPES = frozenset({bool, int, float, str})

Dumps = Callable[[Any], bytes]


class Chunk(NamedTuple):
    kind: str
    """PICKLED, TEXT, or the numpy dtype string of uniform numbers."""
    data: bytes
    sizes: bytes = b""
    """Each item's length in `data`, as little-endian int64. Numbers need none."""


def encode(items: Sequence[Any], dumps: Dumps) -> Chunk:
    """Uniform numbers and strings get plain arrays. Anything else is pickled item by item."""
    types = set(map(type, items))
    if types == {str}:
        return join(TEXT, [item.encode("utf-8", "surrogatepass") for item in items])
    if types == {float} or types == {bool}:
        array = np.array(items)
        return Chunk(array.dtype.str, array.tobytes())
    if types == {int}:
        low, high = min(items), max(items)
        for bits in (8, 16, 32, 64):
            if -(1 << bits - 1) <= low and high < 1 << bits - 1:
                kind = np.dtype(f"<i{bits // 8}").str
                return Chunk(kind, np.array(items, kind).tobytes())
    return join(PICKLED, map(dumps, items))


def join(kind: str, blobs: Iterable[bytes]) -> Chunk:
    blobs = list(blobs)
    return Chunk(kind, b"".join(blobs), np.fromiter(map(len, blobs), "<i8", len(blobs)).tobytes())


def decode(chunk: Chunk) -> list[Any]:
    if chunk.kind not in (PICKLED, TEXT):
        return list(np.frombuffer(chunk.data, chunk.kind).tolist())
    ends = np.frombuffer(chunk.sizes, "<i8").cumsum().tolist()
    blobs = (chunk.data[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return [pickle.loads(blob) if chunk.kind == PICKLED else blob.decode("utf-8", "surrogatepass") for blob in blobs]


def dumps_plain(item: Any) -> bytes:
    return pickle.dumps(item, PROTOCOL)


def reusing_dumps(make: Callable[[io.BytesIO], pickle.Pickler]) -> Dumps:
    """A `dumps` for one thread, which keeps its pickler: making a subclass's costs more than a small item does."""
    file = io.BytesIO()
    pickler = make(file)

    def dumps(item: Any) -> bytes:
        try:
            pickler.dump(item)
            return file.getvalue()
        finally:
            pickler.clear_memo()
            file.seek(0)
            file.truncate()

    return dumps


def compact_dumps() -> Dumps:
    return reusing_dumps(lambda file: CompactPickler(file, PROTOCOL))


def explaining_dumps() -> Dumps:
    """A compact `dumps` whose failure says what to do."""
    compact = compact_dumps()

    def dumps(item: Any) -> bytes:
        try:
            return compact(item)
        except MemoryError:
            raise
        except Exception as error:
            raise BadTypeError(
                f"A {type(item).__name__} can't be shared, because it can't be pickled: {error}. "
                f"Store plain data, and make such objects when an item is read."
            ) from error

    return dumps


def is_dense(tensor: Any) -> bool:
    """Whether a tensor's elements lie in this process's memory, where its strides say."""
    layout = sys.modules["torch"].strided
    return bool(tensor.is_cpu and tensor.layout == layout and not tensor.is_quantized and not tensor.is_nested)


class CompactPickler(pickle.Pickler):
    """Pickles a tensor as its own elements, where torch would write the whole storage behind a view."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if not value.dtype.isnative:  # Only protocol 5 keeps the byte order, and only of a contiguous array.
                return value.copy().__reduce_ex__(PROTOCOL)
            return value.__reduce__()  # Protocol 5 would hand a read-only array back read-only.
        torch = sys.modules.get("torch")  # If it isn't imported, no tensor exists.
        if torch is None or not isinstance(value, torch.Tensor) or type(value) in copyreg.dispatch_table:
            return NotImplemented
        if not is_dense(value):
            return NotImplemented
        if type(value) is torch.Tensor and not value.requires_grad and not vars(value) and value.nbytes < 1 << 31:
            dense = value.resolve_conj().resolve_neg().contiguous()
            data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
            return rebuild_tensor, (value.dtype, tuple(value.shape), data)
        if value.untyped_storage().nbytes() > value.nbytes and not value.requires_grad:
            own = value.clone()
            if type(own) is type(value):
                vars(own).update(vars(value))
                return own.__reduce_ex__(PROTOCOL)
        return NotImplemented


def rebuild_tensor(dtype: Any, shape: tuple[int, ...], data: bytes) -> Any:
    # Unpickling the dtype has imported torch.
    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    if len(data) != tensor.nbytes:
        raise pickle.UnpicklingError(f"a saved tensor of shape {shape} has {len(data)} bytes, not {tensor.nbytes}")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
