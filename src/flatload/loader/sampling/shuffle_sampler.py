"""A shuffle that needs no list of indices."""

import numbers
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import numpy.typing as npt
from torch.utils.data import Sampler

from flatload._errors import BadTypeError, BadValueError, warn
from flatload._stable import allow_first_path, public
from flatload.distributed import ranks
from flatload.loader import callers
from flatload.loader.sampling.permutation import LONGEST, Permutation
from flatload.loader.sampling.shards import Shard

_FORMAT = 1
_BLOCK = 1 << 14  # Small enough for the temporaries to stay in the processor's cache.


class _FromJob:
    def __init__(self, part: int) -> None:
        self._part = part

    def __get__(self, sampler: Any, kind: Any) -> int:
        return ranks.place()[self._part]

    if TYPE_CHECKING:

        def __set__(self, sampler: Any, value: int) -> None: ...


@public
class ShuffleSampler(Sampler[int]):
    """A sampler that shuffles any number of indices in constant memory. Its order differs from `shuffle=True`'s.

    Each pass has a new order, unless `set_epoch` chooses one. Ranks get separate shards of equal length.

    Args:
        data_source_or_length: A dataset, or its length, up to 2**62.
        seed: Determines the order, together with the epoch. It must be the same on all ranks.
        num_replicas: The number of ranks. The default is that of torch.distributed or the launcher, or 1 if a
            framework shards the sampler itself. Pass 1 if the launcher's processes are separate jobs.
        rank: This process's rank. The default comes from the same place.
        drop_last: How to make the shards equal: True drops the last few indices, and False repeats the first few.

    Raises:
        TypeError: If the length, `seed`, `num_replicas` or `rank` is not an integer.
        ValueError: If the length or `rank` is out of range, or `rank` is needed and nothing gives it.

    Example:
        >>> loader = flatload.DataLoader(range(100), batch_size=25, sampler=flatload.ShuffleSampler(100, seed=1))
        >>> sorted(torch.cat(list(loader)).tolist()) == list(range(100))
        True
    """

    # An instance has its own values unless they are yet to be known: a trainer may start its ranks only later.
    rank, num_replicas = _FromJob(0), _FromJob(1)
    _follows_job = _gave_share = _is_sharded_outside = False

    def __init__(
        self,
        data_source_or_length: Sized | SupportsIndex,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
    ) -> None:
        source = data_source_or_length
        self.length = len(source) if isinstance(source, Sized) else _whole(source, "data_source_or_length")
        self.seed = _whole(seed, "seed")
        job_rank, job_size = ranks.place()
        self._follows_job = num_replicas is None and rank is None
        if not self._follows_job or ranks.has_group():
            self.num_replicas = job_size if num_replicas is None else _whole(num_replicas, "num_replicas")
            self.rank = _whole(rank, "rank") if rank is not None else job_rank if self.num_replicas > 1 else 0
        self.drop_last = drop_last
        self.epoch = 0
        """The epoch of the next pass."""
        self._pass: list[int] | None = None  # The epoch and position of the pass under way.
        self._resume_at = 0
        if not 0 <= self.length <= LONGEST:
            raise BadValueError(f"ShuffleSampler takes lengths from 0 to 2**62, not {self.length}.")
        if not 0 <= self.rank < self.num_replicas:
            raise BadValueError(f"rank must be from 0 to num_replicas - 1, but is {self.rank} of {self.num_replicas}.")
        if rank is None and self.num_replicas > job_size:
            raise BadValueError(
                f"num_replicas is {self.num_replicas}, but no process group or launcher of that size gives this "
                f"process's rank. Pass rank, or initialise the process group first."
            )

    def __len__(self) -> int:
        return self._shard().size

    def _shard(self, start: int = 0) -> Shard:
        if self._follows_job and self.num_replicas > 1:
            if _is_being_sharded():
                self._leave_sharding()
            else:
                self._gave_share = True
        return Shard.of(self, start)

    def _leave_sharding(self) -> None:
        self.rank, self.num_replicas, self._is_sharded_outside = 0, 1, True
        if self._gave_share:
            warn(
                "This ShuffleSampler gave its length as one rank's share, and now a framework shards it, so it gives "
                "every index. Anything worked out from the earlier length, such as a learning rate schedule, may be "
                "too short. Pass num_replicas=1."
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this call, the epoch goes up by one with each pass.

        Args:
            epoch: The epoch's number. The same seed and epoch always give the same order.

        Raises:
            TypeError: If `epoch` is not an integer.

        Example:
            >>> sampler = flatload.ShuffleSampler(100)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        epoch = _whole(epoch, "epoch")
        if epoch != self.epoch:
            self._resume_at = 0
        # A trainer may call set_epoch after the loader has begun the pass.
        if self._pass and self._pass[0] != epoch:
            self._pass = None
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        for block, progress in self._blocks(_BLOCK):
            for index in block.tolist():
                progress[1] += 1
                yield index

    def _batches(self, size: int, drop_last: bool, start: int = 0) -> Iterator[npt.NDArray[np.int64]]:
        """Yield the batches that a BatchSampler over this sampler would, as arrays, from a place in the order on."""
        for block, progress in self._blocks(size * max(_BLOCK // size, 1), start):
            for first in range(0, len(block), size):
                batch = block[first : first + size]
                progress[1] += len(batch)
                if len(batch) == size or not drop_last:
                    yield batch

    def _blocks(self, size: int, start: int = 0) -> Iterator[tuple[npt.NDArray[np.int64], list[int]]]:
        # This is lazy, so that a pass begins at its first index: torch's loader makes an iterator that it never uses.
        if self._is_sharded_outside and not _is_being_sharded():
            warn(
                "A framework sharded this ShuffleSampler earlier, so it gives every index to each rank. To use it "
                "without the framework too, build another."
            )
        shard, first = self._shard(start), 0 if start else self._resume_at
        progress = self._pass = [self.epoch, len(self) - shard.size + first]
        permutation = Permutation(self.length, self.seed, self.epoch)
        self.epoch, self._resume_at = self.epoch + 1, 0
        for block in range(first, shard.size, size):
            yield permutation(shard.places(block, min(block + size, shard.size))), progress

    def state_dict(self) -> dict[str, int]:
        """Save the sampler's epoch and its position in the current pass.

        Returns:
            A dict of ints for `load_state_dict`. It doesn't include the rank, so any rank can load it.

        Example:
            >>> sampler = flatload.ShuffleSampler(100)
            >>> first = next(iter(sampler))
            >>> sampler.state_dict()["position"]
            1
        """
        epoch, position = self._pass if self._pass and self._pass[1] < len(self) else (self.epoch, self._resume_at)
        state = {"format": _FORMAT, **self._identity(), "epoch": epoch, "position": position}
        return {**state, "sharded outside": 1} if self._is_sharded_outside else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position.

        Args:
            state: The result of `state_dict()`.

        Raises:
            ValueError: If it was saved with another length, `seed`, `num_replicas` or `drop_last`.

        Example:
            >>> sampler, resumed = flatload.ShuffleSampler(100), flatload.ShuffleSampler(100)
            >>> first = next(iter(sampler))
            >>> resumed.load_state_dict(sampler.state_dict())
            >>> len(list(resumed))
            99
        """
        identity = {"format": _FORMAT, **self._identity()}
        if self._follows_job and state.get("sharded outside"):
            identity["num_replicas"] = 1
        for name, mine in identity.items():
            if state.get(name) != mine:
                raise BadValueError(
                    f"This state doesn't fit the sampler: its {name} is {state.get(name)!r}, not {mine!r}. "
                    f"Build the ShuffleSampler as it was when the state was saved."
                )
        if not all(isinstance(state.get(name), numbers.Integral) for name in ("epoch", "position")):
            raise BadValueError("This state is damaged: it has lost its epoch or position. Load an earlier one.")
        self.epoch, self._resume_at, self._pass = state["epoch"], state["position"], None

    def _identity(self) -> dict[str, int]:
        return {name: int(getattr(self, name)) for name in ("length", "seed", "num_replicas", "drop_last")}


def _is_being_sharded() -> bool:
    return any(caller.shards for caller in callers.current.get())


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadTypeError(f"{name} must be a whole number, not {value!r}.") from None


allow_first_path(ShuffleSampler, "flatload.loader.shuffle_sampler")
