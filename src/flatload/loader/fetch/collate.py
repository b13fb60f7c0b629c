"""Where `default_collate` stacks: for a worker process in the memory that will carry the batch, so that sending copies
nothing, and for a thread in huge pages.
"""

import array
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload.ipc.pickler import is_dense
from flatload.loader.fetch.batches import ARRAY_DTYPES, Allocate
from flatload.loader.fetch.early_stack import LARGE_BATCH, LARGE_SAMPLE, EarlyStacker
from flatload.memory.heap import LARGEST_REUSED
from flatload.memory.segment import use_huge_pages

try:
    from flatload.memory import _stream

    _CAN_STREAM = True
except ImportError:  # It was installed without a compiler.
    _CAN_STREAM = False

_form = operator.attrgetter("dtype", "shape", "strides")
_tensor_form = operator.attrgetter("dtype", "shape", "device", "layout", "requires_grad")


def serve_default_collate(allocate: Allocate) -> EarlyStacker:
    """Patch `default_collate` in this process to stack into tensors from `allocate`. Its other rules are unchanged."""

    def serves(kind: type) -> bool:
        rules = _torch.collate_functions
        if any(issubclass(container, ruled) for ruled in rules for container in (list, tuple, dict)):
            return False
        return rules.get(torch.Tensor) is stack and rules.get(kind) in (stack, stack_arrays) and not _in_a_mode()

    early = EarlyStacker(allocate, _copy_to_row, serves)

    @functools.wraps(_torch.stack_tensors)
    def stack(batch: Any, **options: Any) -> Any:
        if (finished := early.finish(batch)) is not None:
            return finished
        first = batch[0]
        if not is_dense(first):
            return _torch.stack_tensors(batch, **options)
        stacked = allocate((len(batch), *first.shape), first.dtype)
        if not _worth_streaming(stacked, first) or not _only_bytes(batch):
            return torch.stack(batch, 0, out=stacked)
        return _streamed(stacked, map(torch.Tensor.data_ptr, batch))

    def stack_arrays(batch: Any, **options: Any) -> Any:
        """Stack numpy arrays directly. torch converts each to a tensor first, which is slow for small ones."""
        if (finished := early.finish(batch)) is not None:
            return finished
        first = batch[0]
        ordinary = first.ndim and first.dtype in ARRAY_DTYPES and first.flags.c_contiguous and not _in_a_mode()
        if not ordinary or set(map(type, batch)) != {np.ndarray} or len(set(map(_form, batch))) > 1:
            return _torch.stack_arrays(batch, **options)
        stacked = allocate((len(batch), *first.shape), ARRAY_DTYPES[first.dtype])
        if _worth_streaming(stacked, first) and type(batch) in (list, tuple):
            return _streamed(stacked, (sample.ctypes.data for sample in batch))
        np.concatenate(batch, out=stacked.numpy().reshape(len(batch) * len(first), *first.shape[1:]))
        return stacked

    if _torch.collate_functions.get(torch.Tensor) is _torch.stack_tensors:
        _torch.collate_functions[torch.Tensor] = stack
        if _torch.collate_functions.get(np.ndarray) is _torch.stack_arrays:
            _torch.collate_functions[np.ndarray] = stack_arrays
    _serve_numbers(int, "q", torch.int64, _torch.collate_ints)
    _serve_numbers(float, "d", torch.float64, _torch.collate_floats)
    return early


def collate_in_huge_pages(samples: Any) -> Any:
    """Do as `default_collate` does, for a thread. It shares torch's rules with the training loop, so patches none."""
    return _torch.collate_stacking_with(_stack_in_huge_pages, samples)


def _stack_in_huge_pages(batch: Any, **options: Any) -> Any:
    """A batch too large for the allocator to reuse gets fresh pages, and small ones are slow to fault in."""
    first = batch[0]
    is_large = type(first) is torch.Tensor and is_dense(first) and len(batch) * first.nbytes >= LARGEST_REUSED
    if not is_large or _in_a_mode() or not _only_bytes(batch):
        return _torch.stack_tensors(batch, **options)
    stacked = first.new_empty((len(batch), *first.shape))
    use_huge_pages(stacked.data_ptr(), stacked.nbytes)
    try:
        return torch.stack(batch, 0, out=stacked)
    except NotImplementedError:  # Forward-mode autograd has no `out`.
        return _torch.stack_tensors(batch, **options)


def _worth_streaming(stacked: torch.Tensor, sample: Any) -> bool:
    """Several large batches are under way at once, so none is still in a cache when it is used."""
    return _CAN_STREAM and stacked.nbytes >= LARGE_BATCH and sample.nbytes >= LARGE_SAMPLE and not _in_a_mode()


def _copy_to_row(row: Any, sample: Any) -> None:
    if type(row) is np.ndarray:
        row[...] = sample
    elif _CAN_STREAM and _only_bytes([sample]):
        _stream.copy(row.data_ptr(), sample.data_ptr(), row.nbytes)
    else:
        row.copy_(sample)


def _only_bytes(tensors: Any) -> bool:
    """Whether stacking these, of which the first is dense, only joins their bytes."""
    kind = torch.Tensor
    if type(tensors) not in (list, tuple) or set(map(type, tensors)) != {kind}:  # Another sequence may not keep them.
        return False
    if any(map(operator.attrgetter("is_nested"), tensors)):
        return False
    if len(set(map(_tensor_form, tensors))) > 1 or tensors[0].requires_grad:
        return False
    is_lazy = any(map(kind.is_conj, tensors)) or any(map(kind.is_neg, tensors)) or not all(map(kind.data_ptr, tensors))
    return not is_lazy and all(map(kind.is_contiguous, tensors))


def _streamed(stacked: torch.Tensor, addresses: Iterable[int]) -> torch.Tensor:
    start, size = stacked.data_ptr(), stacked.nbytes // len(stacked)
    for row, address in enumerate(addresses):
        _stream.copy(start + row * size, address, size)
    return stacked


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
