"""A dataset over arrays that are already in memory."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import Dataset

from flatload._errors import BadTypeError, BadValueError
from flatload._signals import suppress
from flatload._stable import allow_first_path, public
from flatload.loader.fetch import batches
from flatload.loader.fetch.batches import ARRAY_DTYPES
from flatload.objects.batches import map_children

Array = npt.NDArray[Any] | torch.Tensor
Rows = npt.NDArray[np.int64]


@public
class ArrayDataset(Dataset[Any]):
    """A dataset of the rows of numpy arrays or tensors, which it doesn't copy.

    flatload's loader gathers a whole batch from it with one call per array. A sample's values are tensors.

    Args:
        *arrays: Arrays of equal length, which may be memory-mapped. Samples are tuples, like TensorDataset's.
        batch_transform: Called with each batch, a list or dict of tensors. It must treat rows independently, because
            `dataset[i]` transforms a batch of one row.
        **named_arrays: Arrays by name, in place of `arrays`. Samples are dicts.

    Raises:
        ValueError: If there are no arrays, their lengths differ, or only some of them are named.
        TypeError: If an array is not a numeric numpy array or dense tensor, or `batch_transform` is not callable.

    Example:
        >>> rows = flatload.ArrayDataset(x=torch.zeros(6, 2), y=torch.arange(6))
        >>> next(iter(flatload.DataLoader(rows, batch_size=3)))["y"]
        tensor([0, 1, 2])
    """

    def __init__(self, *arrays: Array, batch_transform: Callable[[Any], Any] | None = None, **named_arrays: Array):
        if bool(arrays) == bool(named_arrays):
            raise BadValueError("ArrayDataset takes one or more arrays, either all by position or all by name.")
        if batch_transform is not None and not callable(batch_transform):
            raise BadTypeError(f"batch_transform must be callable, not {type(batch_transform).__name__}.")
        labelled = named_arrays or {f"array {position}": array for position, array in enumerate(arrays)}
        for label, array in labelled.items():
            if obstacle := why_not_indexable(array):
                raise BadTypeError(f"ArrayDataset can't take {label}: {obstacle}.")
        if len({len(array) for array in labelled.values()}) > 1:
            lengths = ", ".join(f"{label} has {len(array):,}" for label, array in labelled.items())
            raise BadValueError(f"ArrayDataset needs the same number of rows in every array, but {lengths}.")
        self.arrays = tuple(labelled.values())
        self.names = tuple(named_arrays)
        self.batch_transform = batch_transform

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: SupportsIndex) -> Any:
        sample = _first_row(self._gather(np.array([operator.index(index)])))
        return tuple(sample) if type(sample) is list else sample

    def _gather(self, rows: Rows, allocate: batches.Allocate | None = None) -> Any:
        columns = take_rows(self.arrays, rows, allocate)
        batch = dict(zip(self.names, columns, strict=True)) if self.names else columns
        return batch if self.batch_transform is None else self.batch_transform(batch)


def _first_row(batch: Any) -> Any:
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.shape[:1] != (1,):
            raise BadValueError(
                f"batch_transform turned a batch of one row into shape {tuple(batch.shape)}. "
                f"Every array that it returns must keep the rows as its first dimension."
            )
        return batch[0]
    if isinstance(batch, list | tuple) and len(batch) == 1 and isinstance(batch[0], str | bytes):
        return batch[0]
    return map_children(batch, _first_row)


def why_not_indexable(array: Any) -> str | None:
    if not isinstance(array, np.ndarray | torch.Tensor):
        return f"it is a {type(array).__name__}. Convert it with numpy.asarray, or hold it in a SharedList"
    if array.ndim == 0:
        return "it has no rows. Give it a first dimension"
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
            return f"a tensor can't hold its dtype, {array.dtype}. Pass numbers, one array for each field"
    elif array.layout != torch.strided or array.is_nested:
        return "it is not a dense tensor. Convert it with to_dense()"
    return None


def take_rows(arrays: Iterable[Array], rows: Rows, allocate: batches.Allocate | None) -> list[torch.Tensor]:
    """Gather rows with one vectorised call per array, into tensors from `allocate` if it is given."""
    index = torch.from_numpy(rows)
    return [
        _from_array(array, rows, allocate) if isinstance(array, np.ndarray) else _from_tensor(array, index, allocate)
        for array in arrays
    ]


def _from_array(array: npt.NDArray[Any], rows: Rows, allocate: batches.Allocate | None) -> torch.Tensor:
    is_dense = array.flags.c_contiguous and array.flags.aligned  # take() would first copy the whole of any other.
    if allocate and is_dense and array.dtype in ARRAY_DTYPES and rows.min() >= 0 and rows.max() < len(array):
        taken = allocate((len(rows), *array.shape[1:]), ARRAY_DTYPES[array.dtype])
        array.take(rows, 0, taken.numpy(), "clip")  # If it had to check the rows, it would use a buffer.
        return taken
    part = np.asarray(array.take(rows, 0) if is_dense else array[rows])
    return torch.from_numpy(np.ascontiguousarray(part, part.dtype.newbyteorder("=")))


def _from_tensor(tensor: torch.Tensor, index: torch.Tensor, allocate: batches.Allocate | None) -> torch.Tensor:
    """Plain indexing is less than half as fast, but it accepts negative rows, and has a clearer error."""
    if tensor.is_cpu:
        with suppress(IndexError, RuntimeError):
            if allocate and type(tensor) is torch.Tensor and batches.is_plain(tensor):
                return torch.index_select(tensor, 0, index, out=allocate((len(index), *tensor.shape[1:]), tensor.dtype))
            return tensor.index_select(0, index).contiguous()
    return tensor[index].contiguous()


allow_first_path(ArrayDataset, "flatload.loader.array_dataset")
