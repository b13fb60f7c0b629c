"""Reproducing the order and RNG use of torch's own samplers, without a Python int for each row."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from flatload import _torch
from flatload.loader.sampling.shards import Shard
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

    def __init__(self, index_sampler: Iterable[Any], *, as_arrays: bool, size: int = 0, start: int = 0) -> None:
        """Begin a pass.

        Args:
            as_arrays: Whether a batch may be an integer array in place of a list.
            size: Takes the place of a BatchSampler's own size and `drop_last`.
            start: The place in a `sharded_sampler`'s order from which the ranks share it out.
        """
        self._made: list[Iterator[Any]] = []
        self._batched: Any = None
        sampler: Any = index_sampler
        if iterates_as(sampler, BatchSampler):
            self._batched = sampler.sampler
            self.batches = _batches(sampler, size, start, as_arrays, self._made)
        elif start and iterates_as(sampler, ShuffleSampler):
            self.batches = (int(batch[0]) for batch in sampler._batches(1, False, start))
        elif (blocks := _blocks(sampler, start)) is not None:
            self.batches = chain.from_iterable(map(attrgetter("data"), blocks))  # A memoryview yields Python ints.
        else:
            self.batches = iter(sampler)
            self._made.append(self.batches)

    def iterator(self, *, make: bool = False) -> Iterator[Any] | None:
        """Return the user's sampler's iterator, if any. Under a BatchSampler it is created with the first batch."""
        if make and not self._made:
            self._made.append(iter(self._batched))
        return self._made[0] if self._made else None


def _batches(batcher: BatchSampler, size: int, start: int, as_arrays: bool, made: list[Iterator[Any]]) -> Iterator[Any]:
    sampler: Any = batcher.sampler
    size, drop_last = (size, False) if size else (batcher.batch_size, batcher.drop_last)
    if iterates_as(sampler, ShuffleSampler):
        arrays = sampler._batches(size, drop_last, start)
    elif (blocks := _blocks(sampler, start)) is not None:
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
    if iterates_as(sampler, BatchSampler):
        sampler = sampler.sampler
    known = type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor, _torch.EndlessSampler)
    return known or any(iterates_as(sampler, kind) for kind in _KNOWN_SAMPLERS)


def regrouping(index_sampler: Any) -> tuple[int, bool] | None:
    """Return the batch size and `drop_last`, if batches are only consecutive indices, and so could have any size."""
    return (index_sampler.batch_size, index_sampler.drop_last) if iterates_as(index_sampler, BatchSampler) else None


def sharded_sampler(index_sampler: Any) -> Any:
    """Return the sampler, if it is one that a `Shard` describes."""
    sampler = index_sampler.sampler if iterates_as(index_sampler, BatchSampler) else index_sampler
    return sampler if iterates_as(sampler, DistributedSampler) or iterates_as(sampler, ShuffleSampler) else None


def dealing(index_sampler: Any) -> tuple[int, int]:
    """Return the number of ranks that a `sharded_sampler` deals out to, and its own rank."""
    sampler = sharded_sampler(index_sampler)
    return (1, 0) if sampler is None else (sampler.num_replicas, sampler.rank)


def iterates_as(sampler: Any, kind: type[Any]) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _blocks(sampler: Any, start: int) -> Iterator[Block] | None:
    if iterates_as(sampler, SequentialSampler):
        length = len(sampler.data_source)
        return (np.arange(first, min(first + _BLOCK, length)) for first in range(0, length, _BLOCK))
    if iterates_as(sampler, DistributedSampler):
        return _shard(sampler, start)
    if iterates_as(sampler, RandomSampler) and not sampler.replacement:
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


def _shard(sampler: DistributedSampler[Any], start: int) -> Iterator[Block]:
    shard = Shard.of(sampler, start)
    # The sampler's size was fixed when it was made, though its dataset may have changed since.
    length, size = shard.length, shard.size if start else len(range(sampler.rank, sampler.total_size, shard.ranks))
    if sampler.drop_last and length < sampler.total_size:
        raise AssertionError(f"The dataset has shrunk to {length} samples since its DistributedSampler was made")
    seed = sampler.seed + sampler.epoch
    order = _permutation(length, torch.Generator().manual_seed(seed)) if sampler.shuffle else None
    places = (shard.places(first, min(first + _BLOCK, size)) for first in range(0, size, _BLOCK))
    return places if order is None else map(order.__getitem__, places)


def _regroup(blocks: Iterator[Block], size: int) -> Iterator[Block]:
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
        stop = len(block) - (len(block) - start) % size
        for position in range(start, stop, size):
            yield block[position : position + size].astype(np.int64)
        carried = block[stop:].astype(np.int64)
        del block
    if len(carried):
        yield carried
