"""Recognising datasets whose batches can be gathered straight from their arrays."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from flatload import _torch
from flatload.loader.fetch import batches
from flatload.loader.fetch.array_dataset import ArrayDataset, Rows, take_rows, why_not_indexable
from flatload.loader.settings import FetchSpec
from flatload.objects.batches import map_children
from flatload.sharing.copy_on_read import take_ints


@dataclass(frozen=True)
class DirectIndexer:
    base: Any
    subsets: tuple[Subset[Any], ...]
    """The Subsets that wrap `base`, outermost first."""

    @classmethod
    def of(cls, spec: FetchSpec) -> Self | None:
        if spec.iterable or not spec.batched or spec.collate_fn is not default_collate:
            return None
        if inspect.unwrap(_torch.collate_functions[torch.Tensor]) is not _torch.stack_tensors:
            return None  # The user has registered another way to collate tensors.
        dataset, subsets = spec.dataset, []
        while reads_as(dataset, Subset):
            subsets.append(dataset)
            dataset = dataset.dataset
        if reads_as(dataset, TensorDataset):
            plain = all(type(t) is torch.Tensor and not t.requires_grad for t in dataset.tensors)
            if not plain or any(map(why_not_indexable, dataset.tensors)) or not dataset.tensors:
                return None
        elif not reads_as(dataset, ArrayDataset):
            return None
        return cls(dataset, tuple(subsets))

    @property
    def is_pure(self) -> bool:
        """Whether gathering runs none of the user's code."""
        return not isinstance(self.base, ArrayDataset) or self.base.batch_transform is None

    def rows(self, index: Any) -> Rows | None:
        """Map a batch's indices to rows of the base arrays. Return None if they aren't all integers."""
        rows = _as_rows(index)
        for subset in self.subsets:
            if rows is None:
                break
            chosen = subset.indices
            if isinstance(chosen, np.ndarray | torch.Tensor):
                rows = _as_rows(chosen[rows])
            elif isinstance(chosen, range) and rows.min() >= 0 and rows.max() < len(chosen):
                rows = chosen.start + rows * chosen.step
            elif (taken := take_ints(chosen, rows)) is not None:
                rows = taken
            else:
                rows = _as_rows(list(map(chosen.__getitem__, rows.tolist())))
        return rows

    def gather(self, rows: Rows, allocate: batches.Allocate | None) -> Any:
        if isinstance(self.base, TensorDataset):
            return take_rows(self.base.tensors, rows, allocate)
        batch = self.base._gather(rows, allocate if self.is_pure else None)
        return batch if self.is_pure else _as_collated(batch)


def reads_as(dataset: Any, kind: type[Any]) -> bool:
    """Whether a dataset is a `kind` that doesn't override how samples are read."""
    if not isinstance(dataset, kind):
        return False
    methods = ("__getitem__", "__getitems__")
    same = (getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods)
    return all(same) and "__getitems__" not in vars(dataset)


def _as_rows(index: Any) -> Rows | None:
    if isinstance(index, torch.Tensor):
        index = index.numpy(force=True)
    elif not isinstance(index, np.ndarray):
        if not isinstance(index, list | tuple | range):
            return None
        if not all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, index))):
            return None
        index = np.array(index)
    if index.ndim != 1 or index.dtype.kind not in "iu" or not len(index):
        return None
    return np.require(index, np.int64, ["C", "W"])


def _as_collated(batch: Any) -> Any:
    """Convert a transformed batch to what collating its rows would give: arrays to tensors, and tuples to lists."""
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(np.require(batch, requirements=["C", "W"]))
    if isinstance(batch, torch.Tensor):
        return batch.contiguous()
    converted = map_children(batch, _as_collated)
    return list(converted) if type(converted) is tuple else converted
