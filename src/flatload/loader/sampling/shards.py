"""The samplers that deal one order out to the ranks in turn, so that the rest of an epoch can be dealt out anew."""

from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
from torch.utils.data import DistributedSampler


class Shard(NamedTuple):
    """One rank's part of an epoch's order, from the place `start` on."""

    length: int
    ranks: int
    rank: int
    drop_last: bool
    start: int = 0

    @classmethod
    def of(cls, sampler: Any, start: int = 0) -> Self:
        """`sampler` is a ShuffleSampler or a DistributedSampler."""
        length = len(sampler.dataset) if isinstance(sampler, DistributedSampler) else sampler.length  # type: ignore[arg-type]
        return cls(length, sampler.num_replicas, sampler.rank, sampler.drop_last, start)

    @property
    def size(self) -> int:
        rest = max(self.length - self.start, 0)
        return rest // self.ranks if self.drop_last else -(-rest // self.ranks)

    def places(self, first: int, stop: int) -> npt.NDArray[np.int64]:
        """Return where in the order a range of this rank's samples lie. Padding repeats the order's start."""
        places = np.arange(first, stop, dtype=np.int64) * self.ranks + (self.start + self.rank)
        return places % self.length if places[-1] >= self.length else places
