"""The `state_dict` protocol, and converting states to types that `torch.load(weights_only=True)` accepts."""

import copy
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload._errors import BadValueError

_NUMPY = "flatload.numpy"
_PLAIN_KINDS = "biufcSUMm"


def is_stateful(value: Any) -> bool:
    kind = type(value)
    return callable(getattr(kind, "state_dict", None)) and callable(getattr(kind, "load_state_dict", None))


def state_of(value: Any) -> Any:
    return value.state_dict() if is_stateful(value) else None


def load_into(value: Any, state: Any) -> None:
    if state is not None and is_stateful(value):
        value.load_state_dict(state)


def is_same_state(one: Any, other: Any) -> bool:
    """Whether two states are equal. Objects of other classes are equal only if they say so."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same_state(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same_state, one, other))
    if isinstance(one, np.ndarray | torch.Tensor):
        return one.shape == other.shape and bool((one == other).all())
    return (one == other) is True or (isinstance(one, np.generic) and bool(one == other))


def is_plain_array(value: Any) -> bool:
    """Whether this is a numpy array or scalar that its dtype, shape and bytes describe."""
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _PLAIN_KINDS


def array_parts(value: Any) -> tuple[str, tuple[int, ...] | None, bytes | None]:
    # weights_only refuses empty bytes.
    return value.dtype.str, value.shape if type(value) is np.ndarray else None, value.tobytes() or None


def array_from(dtype: str, shape: tuple[int, ...] | None, data: bytes | None) -> Any:
    if np.dtype(dtype).kind not in _PLAIN_KINDS:  # numpy would take the bytes for the addresses of objects.
        raise BadValueError(f"This state is damaged: it can't have an array of dtype {dtype!r}.")
    array = np.ndarray(shape or (), dtype, bytearray(data or b""))
    return array[()] if shape is None else array


def to_portable(value: Any) -> Any:
    """Return a deep copy with numpy values encoded as plain types. Objects of other classes are just copied."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind in (list, tuple):
        return kind(value if set(map(type, value)) <= ATOMS else map(to_portable, value))
    if kind is dict:
        return {key: to_portable(item) for key, item in value.items()}
    if is_plain_array(value):
        return {_NUMPY: array_parts(value)}
    return copy.deepcopy(value)


def from_portable(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(value if set(map(type, value)) <= ATOMS else map(from_portable, value))
    if kind is not dict:
        return copy.deepcopy(value)
    return array_from(*value[_NUMPY]) if _NUMPY in value else {key: from_portable(item) for key, item in value.items()}
