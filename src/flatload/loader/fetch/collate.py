"""Collating a worker's batches straight into the memory that will carry them, so that sending copies nothing."""

import array
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload.ipc.pickler import is_dense
from flatload.loader.fetch.batches import Allocate

_ARRAY_DTYPES = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhiqefdFD"}
_form = operator.attrgetter("dtype", "shape", "strides")


def serve_default_collate(allocate: Allocate) -> None:
    """Patch `default_collate` in this process to stack into tensors from `allocate`. Its other rules are unchanged."""

    @functools.wraps(_torch.stack_tensors)
    def stack(batch: Any, **options: Any) -> Any:
        first = batch[0]
        if not is_dense(first):
            return _torch.stack_tensors(batch, **options)
        return torch.stack(batch, 0, out=allocate((len(batch), *first.shape), first.dtype))

    def stack_arrays(batch: Any, **options: Any) -> Any:
        """Stack numpy arrays directly. torch converts each to a tensor first, which is slow for small ones."""
        first = batch[0]
        ordinary = first.ndim and first.dtype in _ARRAY_DTYPES and first.flags.c_contiguous and not _in_a_mode()
        if not ordinary or set(map(type, batch)) != {np.ndarray} or len(set(map(_form, batch))) > 1:
            return _torch.stack_arrays(batch, **options)
        stacked = allocate((len(batch), *first.shape), _ARRAY_DTYPES[first.dtype])
        np.concatenate(batch, out=stacked.numpy().reshape(len(batch) * len(first), *first.shape[1:]))
        return stacked

    if _torch.collate_functions.get(torch.Tensor) is _torch.stack_tensors:
        _torch.collate_functions[torch.Tensor] = stack
        if _torch.collate_functions.get(np.ndarray) is _torch.stack_arrays:
            _torch.collate_functions[np.ndarray] = stack_arrays
    _serve_numbers(int, "q", torch.int64, _torch.collate_ints)
    _serve_numbers(float, "d", torch.float64, _torch.collate_floats)


def _in_a_mode() -> bool:
    """Whether a torch function mode, such as a default device, affects how tensors are created."""
    return bool(torch.overrides.has_torch_function((None,)))


def _serve_numbers(kind: type, code: str, dtype: torch.dtype, theirs: Callable[..., Any]) -> None:
    """Collate Python numbers through `array.array`, which is up to three times as fast as `torch.tensor`."""

    @functools.wraps(theirs)
    def collate(batch: Any, **options: Any) -> Any:
        if set(map(type, batch)) == {kind} and not _in_a_mode():
            try:
                return torch.frombuffer(array.array(code, batch), dtype=dtype).clone()
            except OverflowError:
                pass  # torch has its own error for this.
        return theirs(batch, **options)

    if _torch.collate_functions.get(kind) is theirs:
        _torch.collate_functions[kind] = collate
