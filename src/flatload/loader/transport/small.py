"""Sending a batch that is only a few small tensors as plain values, which is faster than pickling them."""

import ctypes
from typing import Any

import torch

from flatload.loader.fetch.batches import is_plain
from flatload.loader.transport.layout import CPU, DTYPES

IN_MESSAGE = 32 * 1024
"""The most bytes of a batch that are sent inside its reply."""

_TENSOR, _LIST, _TUPLE = range(3)
_OUTLINES = {torch.Tensor: _TENSOR, list: _LIST, tuple: _TUPLE}

Outline = int | list[str]
"""What holds the tensors: one of the kinds above, or a dict with these keys."""


def take_apart(batch: Any) -> tuple[Outline, int, list[tuple[Any, ...]]] | None:
    """Return a batch's outline, its size, and each tensor's layout and bytes. Return None if it isn't that simple."""
    outline: Outline | None = _OUTLINES.get(type(batch))
    if outline is not None:
        tensors = (batch,) if outline == _TENSOR else batch
    elif type(batch) is dict and set(map(type, batch)) == {str}:
        outline, tensors = list(batch), batch.values()
    else:
        return None
    total, leaves = 0, {}
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not is_plain(tensor):
            return None
        address, size = tensor.data_ptr(), tensor.nbytes
        # A view must keep its place in its storage, and go on sharing it with any other.
        if (total := total + size) > IN_MESSAGE or tensor.untyped_storage().nbytes() != size or address in leaves:
            return None
        if not address or not tensor.is_contiguous():
            return None
        leaves[address] = str(tensor.dtype), (*tensor.shape,), tensor.stride(), ctypes.string_at(address, size)
    return outline, total, list(leaves.values())


def put_together(outline: Outline, leaves: list[tuple[Any, ...]]) -> Any:
    tensors = []
    for dtype, shape, strides, data in leaves:
        tensors.append(tensor := torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=CPU))
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    if isinstance(outline, list):
        return dict(zip(outline, tensors, strict=True))
    return tensors[0] if outline == _TENSOR else tensors if outline == _LIST else tuple(tensors)
