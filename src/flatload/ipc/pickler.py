"""A pickler that writes no more of a tensor or array than its own elements. Messages and containers both use it."""

import copyreg
import ctypes
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from flatload._stable import stable

PROTOCOL = 5

Dumps = Callable[[Any], bytes]


def reusing_dumps(make: Callable[[io.BytesIO], pickle.Pickler]) -> Dumps:
    """Return a single-threaded `dumps` that reuses its pickler, since creating one costs more than a small item."""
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


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is an ordinary strided one in CPU memory."""
    layout = sys.modules["torch"].strided
    return bool(tensor.is_cpu and tensor.layout == layout and not tensor.is_quantized and not tensor.is_nested)


def is_bare(tensor: Any) -> bool:
    """Whether a dense tensor has nothing to pickle but its dtype, shape and elements."""
    plain = type(tensor) is sys.modules["torch"].Tensor and not tensor.requires_grad and not vars(tensor)
    return bool(plain and tensor.nbytes < 1 << 31)


def reduce_bare_tensor(tensor: Any) -> tuple[Any, ...]:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return rebuild_tensor, (tensor.dtype, tuple(tensor.shape), ctypes.string_at(dense.data_ptr(), dense.nbytes))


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
        if is_bare(value):
            return reduce_bare_tensor(value)
        if value.untyped_storage().nbytes() > value.nbytes and not value.requires_grad:
            own = value.clone()
            if type(own) is type(value):
                vars(own).update(vars(value))
                return own.__reduce_ex__(PROTOCOL)
        return NotImplemented


@stable
def rebuild_tensor(dtype: Any, shape: tuple[int, ...], data: bytes) -> Any:
    # Unpickling the dtype has imported torch.
    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    if len(data) != tensor.nbytes:
        raise pickle.UnpicklingError(f"a saved tensor of shape {shape} has {len(data)} bytes, not {tensor.nbytes}")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
