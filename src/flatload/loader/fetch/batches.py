"""Casting a batch's fields, and describing it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from flatload._errors import BadValueError
from flatload.ipc.pickler import is_dense
from flatload.objects.batches import arrays_in, map_children, weighted_arrays, with_items

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
ARRAY_DTYPES = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefdFD"}


def describe(batch: Any) -> str:
    """Describe a batch's largest array, as in "64 x 3x896x896 float32"."""
    largest = max(arrays_in(batch), key=lambda array: array.nbytes, default=None)
    if largest is None or not largest.ndim:
        return ""
    rows, *rest = map(str, largest.shape)
    return f"{' x '.join(filter(None, [rows, 'x'.join(rest)]))} {str(largest.dtype).removeprefix('torch.')}"


def cast_fields(batch: Any, cast: Mapping[Any, torch.dtype], allocate: Allocate | None) -> Any:
    if isinstance(batch, torch.Tensor) and list(cast) == [0]:  # A sample that is one tensor has one field.
        return _cast(batch, cast[0], allocate)
    if isinstance(batch, Mapping):
        keys = {key: key for key in batch}
    else:
        positions = range(len(batch) if isinstance(batch, list | tuple) else 0)
        keys = {i: i for i in positions} | {name: i for i, name in enumerate(getattr(batch, "_fields", ()))}
    changes = {}
    for field, dtype in cast.items():
        if field not in keys:
            raise BadValueError(
                f"cast names the field {field!r}, but the batch is a {type(batch).__name__} with the fields "
                f"{list(keys)}. Name one of those, or cast in collate_fn."
            )
        value = batch[keys[field]]
        if not any(weighted_arrays(value)) and not (isinstance(value, list | tuple) and not value):
            raise BadValueError(f"cast names the field {field!r}, which holds no tensor. Take it out of cast.")
        changes[keys[field]] = _cast(value, dtype, allocate)
    return with_items(batch, changes)


def _cast(value: Any, dtype: torch.dtype, allocate: Allocate | None) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    if not isinstance(value, torch.Tensor):
        return map_children(value, lambda item: _cast(item, dtype, allocate))
    if allocate and type(value) is torch.Tensor and value.dtype != dtype and is_plain(value) and value.is_contiguous():
        return allocate(tuple(value.shape), dtype).copy_(value)
    return value.to(dtype)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is fully described by its dtype, shape, strides and bytes."""
    return is_dense(tensor) and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
