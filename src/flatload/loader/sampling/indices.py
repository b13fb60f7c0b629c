"""Reproducing the order and RNG use of torch's own samplers, without a Python int for each row."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from flatload import _torch
from flatload.loader.sampling.shuffle_sampler import ShuffleSampler

Block = npt.NDArray[Any]
_BLOCK = 1 << 16
_KNOWN_SAMPLERS = (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    ShuffleSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class SamplerPass:
    """One pass over an index sampler. Creating it matches torch's `iter(sampler)`, and `batches` yields the same."""

    def __init__(self, index_sampler: Iterable[Any], *, as_arrays: bool) -> None:
        """With `as_arrays`, a batch may be an integer array in place of a list."""
        self._made: list[Iterator[Any]] = []
        self._batched: Any = None
        sampler: Any = index_sampler
        if _iterates_as(sampler, BatchSampler):
            self._batched = sampler.sampler
            self.batches = _batches(sampler, as_arrays, self._made)
        elif (blocks := _blocks(sampler)) is not None:
            self.batches = (index for batch in _regroup(blocks, 1024, exact=False) for index in batch.tolist())
        else:
            self.batches = iter(sampler)
            self._made.append(self.batches)

    def iterator(self, *, make: bool = False) -> Iterator[Any] | None:
        """Return the user's sampler's iterator, if any. Under a BatchSampler it is created with the first batch."""
        if make and not self._made:
            self._made.append(iter(self._batched))
        return self._made[0] if self._made else None


def _batches(batcher: BatchSampler, as_arrays: bool, made: list[Iterator[Any]]) -> Iterator[Any]:
    sampler: Any = batcher.sampler
    size, drop_last = batcher.batch_size, batcher.drop_last
    if _iterates_as(sampler, ShuffleSampler):
        arrays = sampler._batches(size, drop_last)
    elif (blocks := _blocks(sampler)) is not None:
        arrays = (batch for batch in _regroup(blocks, size) if len(batch) == size or not drop_last)
    else:
        if not made:
            made.append(iter(sampler))
        while (batch := list(islice(made[0], size))) and (len(batch) == size or not drop_last):
            yield batch
        return
    yield from arrays if as_arrays else map(np.ndarray.tolist, arrays)


def draws_only_at_first(sampler: Any) -> bool:
    """Whether a sampler is known to use the global RNGs for its first index at most, and to need no trial."""
    if _iterates_as(sampler, BatchSampler):
        sampler = sampler.sampler
    known = type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor, _torch.EndlessSampler)
    return known or any(_iterates_as(sampler, kind) for kind in _KNOWN_SAMPLERS)


def _iterates_as(sampler: Any, kind: type[Any]) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _blocks(sampler: Any) -> Iterator[Block] | None:
    if _iterates_as(sampler, SequentialSampler):
        length = len(sampler.data_source)
        return (np.arange(start, min(start + _BLOCK, length)) for start in range(0, length, _BLOCK))
    if _iterates_as(sampler, DistributedSampler):
        return _shard(sampler)
    if _iterates_as(sampler, RandomSampler) and not sampler.replacement:
        return _shuffles(sampler) if sampler.generator is None or sampler.generator.device.type == "cpu" else None
    return None


def _permutation(length: int, generator: torch.Generator) -> Block:
    dtype = torch.int32 if length < 1 << 31 else torch.int64
    return torch.randperm(length, generator=generator, dtype=dtype, device="cpu").numpy()


def _shuffles(sampler: RandomSampler) -> Iterator[Block]:
    length, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_().item()))
    whole, rest = divmod(sampler.num_samples, length)
    for _ in range(whole):
        yield _permutation(length, generator)
    # torch shuffles once more even if it uses none of the result, and the user's RNG must advance just as far.
    if rest or sampler.generator is not None:
        yield _permutation(length, generator)[:rest]


def _shard(sampler: DistributedSampler[Any]) -> Iterator[Block]:
    length, stop, step = len(sampler.dataset), sampler.total_size, sampler.num_replicas  # type: ignore[arg-type]
    if sampler.drop_last and length < stop:
        raise AssertionError(f"The dataset has shrunk to {length} samples since its DistributedSampler was made")
    seed = sampler.seed + sampler.epoch
    order = _permutation(length, torch.Generator().manual_seed(seed)) if sampler.shuffle else None
    starts = range(sampler.rank, stop, _BLOCK * step)
    # Padding repeats the order from its start.
    places = (np.arange(start, min(start + _BLOCK * step, stop), step) % length for start in starts)
    return places if order is None else map(order.__getitem__, places)


def _regroup(blocks: Iterator[Block], size: int, *, exact: bool = True) -> Iterator[Block]:
    """Cut blocks into batches. The next block is requested only when needed, since making it may use an RNG.

    Batches are copies, so that a finished permutation is freed before the next is made.
    """
    carried = np.empty(0, np.int64)
    for block in blocks:
        start = 0
        if len(carried):
            start = size - len(carried)
            carried = np.concatenate([carried, block[:start]])
            if len(carried) < size:
                continue
            yield carried
        stop = len(block) - (len(block) - start) % size if exact else len(block)
        for position in range(start, stop, size):
            yield block[position : position + size].astype(np.int64)
        carried = block[stop:].astype(np.int64)
        del block
    if len(carried):
        yield carried
