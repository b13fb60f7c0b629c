"""The indices that a sampler may give. A bad sample is replaced by one of them, so never by a held-out one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from flatload.loader.sampling.indices import iterates_as
from flatload.loader.sampling.shuffle_sampler import ShuffleSampler

_MOST = 4096
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)


def population(index_sampler: Any, *, batched: bool) -> Sequence[Any]:
    """Return the indices, or an even sample of them if they aren't a range. It is empty if they aren't known."""
    sampler = index_sampler
    if batched and type(sampler) in _LISTS:
        return _some([key for batch in _some(sampler) if type(batch) in _LISTS for key in batch])
    if batched:
        sampler = sampler.sampler if iterates_as(sampler, data.BatchSampler) else None
    if iterates_as(sampler, data.SequentialSampler) or iterates_as(sampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if iterates_as(sampler, data.DistributedSampler):
        return range(len(sampler.dataset))
    if iterates_as(sampler, ShuffleSampler):
        return range(sampler.length)
    if iterates_as(sampler, data.WeightedRandomSampler):
        return [int(row) for row in _some(sampler.weights.cpu().numpy().nonzero()[0])]
    if iterates_as(sampler, data.SubsetRandomSampler):
        return _some(sampler.indices)
    return _some(sampler) if type(sampler) in _LISTS else ()


def _some(keys: Any) -> Sequence[Any]:
    return [keys[place] for place in range(0, len(keys), len(keys) // _MOST + 1)]
