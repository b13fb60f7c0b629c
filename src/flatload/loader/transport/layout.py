"""Finding the memory ranges that a batch's tensors and arrays cover, so that each range is sent only once."""

from typing import Any

import numpy as np
import torch

LARGE = 64 * 1024
"""From this size on, a part gets a block of its own."""
TENSOR, STORAGE, ARRAY = range(3)
CPU = torch.device("cpu")
DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}

Span = tuple[int, int, torch.UntypedStorage | None]
"""A part's address and size, and the storage that starts there if the part is of one."""


def lay_out(found: list[Any]) -> tuple[list[Span], list[Any]]:
    """Return each part's span, and each leaf's layout. The addresses are valid while `found` lives."""
    spans: list[Span] = []
    leaves: list[Any] = [None] * len(found)
    sharing: dict[int, tuple[Any, list[int]]] = {}
    for position, value in enumerate(found):
        if type(value) is np.ndarray:
            leaves[position] = ARRAY, len(spans), value.dtype, value.shape, value.strides
            spans.append((value.ctypes.data, value.nbytes, None))
        else:
            storage = value.untyped_storage() if type(value) is torch.Tensor else value
            sharing.setdefault(id(storage), (storage, []))[1].append(position)

    for storage, positions in sharing.values():
        size = storage.nbytes()
        whole = size < 4096 or size <= 2 * sum(_size(found[position]) for position in positions)
        for start, stop, views in [(0, size, positions)] if whole else _runs(found, positions):
            address = storage.data_ptr() + start
            if len(views) == 1 and stop - start > 4 * _size(found[views[0]]) + LARGE:
                # A column of a large table: nearly all that it spans belongs to other samples.
                dense = found[views[0]] = found[views[0]].clone(memory_format=torch.contiguous_format)
                address, start, stop = dense.data_ptr(), 0, dense.nbytes
            for position in views:
                view = found[position]
                if type(view) is torch.Tensor:
                    offset = max(view.storage_offset() - start // view.itemsize, 0)
                    leaves[position] = TENSOR, len(spans), str(view.dtype), offset, tuple(view.shape), view.stride()
                else:
                    leaves[position] = STORAGE, len(spans)
            spans.append((address, stop - start, storage if address == storage.data_ptr() else None))
    return spans, leaves


def _size(view: Any) -> int:
    return int(view.nbytes if type(view) is torch.Tensor else view.nbytes())


def _runs(found: list[Any], positions: list[int]) -> list[tuple[int, int, list[int]]]:
    """Return the ranges of a storage that tensors cover, such as a few rows of the dataset's one big tensor."""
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
