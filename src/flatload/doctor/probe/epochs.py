"""Following each epoch in the training process: its first wait, whether it trains, and what has been set for it."""

import itertools
import os
import reprlib
import sys
from collections import Counter
from collections.abc import Iterator
from time import monotonic
from typing import Any

import torch
from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from flatload._atoms import ATOMS
from flatload._lifetime import WeakKeys
from flatload.distributed import ranks
from flatload.doctor.probe.client import COMPARED_EPOCHS, RecorderClient
from flatload.doctor.probe.settings import DatasetReads
from flatload.doctor.record import Epoch
from flatload.objects import rngs, walk
from flatload.objects.code import is_the_programs
from flatload.objects.fingerprints import fingerprint

_MOST_AT_ONE_SITE = 200


def _parts(loader: Any) -> Iterator[Any]:
    """Yield a loader's samplers and datasets, with those that they wrap."""
    waiting = [loader]
    for holder in itertools.islice(waiting, 16):
        members = walk.instance_dict(holder)
        inner = [members[name] for name in ("batch_sampler", "sampler", "dataset") if members.get(name) is not None]
        waiting += inner
        yield from inner


def _describe_shuffler(loader: Any, epoch: Epoch) -> None:
    """Name the sampler or dataset whose samples should follow `set_epoch`, and note what that method has set."""
    for part in _parts(loader):
        kind, members = type(part), walk.instance_dict(part)
        epoch.is_one_replica |= members.get("num_replicas") == 1
        if isinstance(part, RandomSampler | SubsetRandomSampler):  # Uneven weights repeat by chance.
            epoch.random_sampler = kind.__name__
        code = getattr(getattr(kind, "set_epoch", None), "__code__", None)
        if code is None or members.get("shuffle") is False or epoch.shuffler:
            continue
        values = {name: members.get(name, getattr(kind, name, None)) for name in code.co_names}
        # Libraries' wrappers and streams have the method whether or not they shuffle.
        shuffles = members.get("shuffle") is True or is_the_programs(kind.__module__)
        if isinstance(part, IterableDataset) and not shuffles:
            shuffles = any(rngs.is_rng(node.value) for node in walk.walk({"": part}, rngs.is_short, most=500).values())
        elif not hasattr(kind, "__iter__"):
            read = DatasetReads(part, None).names
            shuffles = epoch.is_by_index = shuffles and any(type(values[name]) is int for name in read & values.keys())
        if shuffles:
            epoch.shuffler, epoch.setting = kind.__name__, repr(list(map(fingerprint, values.values())))[:200]


def _uses_fsdp() -> bool:
    """`fully_shard` takes a device mesh too, but its ranks must split the data. It subclasses each module's class."""
    base = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return bool(base and base.__subclasses__())


class EpochWatcher:
    def __init__(self, client: RecorderClient) -> None:
        self._client = client
        self._numbers = itertools.count()
        self._counts: Counter[Any] = Counter()
        self._current = WeakKeys[tuple[Epoch, list[float]] | None]()
        """For each iterator: its epoch, and the time and the number of training steps at its first batch."""
        self._unsent: dict[int, Epoch] = {}
        self._workers = WeakKeys[tuple[list[int], dict[str, Any]]]()
        """For each iterator: its workers' pids and, if they are persistent, what they were given."""
        self._steps = 0
        self.is_compared = False
        """Whether the latest epoch is one of the first few of its dataset."""

    def starting(self, loader: Any, site: str) -> Epoch | None:
        self.is_compared = False
        if self._counts[site] >= _MOST_AT_ONE_SITE:
            return None
        self._counts.update([site, (site, id(loader.dataset))])
        dataset, workers = loader.dataset, int(loader.num_workers)
        epoch = Epoch(next(self._numbers), monotonic(), site, id(dataset), type(dataset).__name__, workers)
        self.is_compared = max(self._counts[site, id(dataset)], self._counts[site] / 4) <= COMPARED_EPOCHS
        epoch.iterable, epoch.persistent = isinstance(dataset, IterableDataset), bool(loader.persistent_workers)
        epoch.batch_size, (epoch.rank, epoch.ranks) = getattr(loader, "batch_size", None) or 0, ranks.place()
        epoch.may_train = torch.is_grad_enabled() and not any(type(p) is SequentialSampler for p in _parts(loader))
        if self.is_compared:
            epoch.is_one_replica = self._client.may_split_model and not _uses_fsdp()
            _describe_shuffler(loader, epoch)
        if self.is_compared and epoch.iterable and is_the_programs(type(dataset).__module__):
            names = " ".join(DatasetReads(dataset, None).names).lower()
            epoch.knows_workers = "get_worker_info" in names or loader.worker_init_fn is not None
            epoch.knows_ranks = "rank" in names or "shard" in names
        self._client.send("epoch", **vars(epoch))
        return epoch

    def started(self, epoch: Epoch | None, loader: Any, iterator: Any, new_workers: list[int]) -> None:
        if epoch is None:
            self._current[iterator] = None
            return
        self._current[iterator], self._unsent[epoch.number] = (epoch, []), epoch
        pids, given = self._workers.get(iterator) or ([], {})
        is_checked = new_workers or (pids and (self.is_compared or self._client.credit() > 0))
        if epoch.persistent and is_checked:
            # The first marks are taken after the workers have started, as that may move tensors to shared memory.
            reads = DatasetReads(loader.dataset, loader.collate_fn)
            marks = reads.marks()
            given = marks if new_workers else given
            if changed := {path for path in given.keys() & marks.keys() if given[path] != marks[path]}:
                for path in itertools.islice(reads.settings(changed), 8):
                    shown = (reprlib.repr(v) if type(v) in ATOMS else "" for v in (given[path], marks[path]))
                    epoch.stale[path[:200]] = list(shown)
        self._workers[iterator] = new_workers or pids, given
        epoch.pids = new_workers or pids or [os.getpid()]
        self.report()

    def delivered(self, iterator: Any, asked: float, now: float) -> None:
        if self._client.has_stepped:
            self._client.has_stepped, self._steps = False, self._steps + 1
        if (current := self._current.get(iterator)) is None:
            return
        epoch, first = current
        epoch.batches += 1
        self._unsent[epoch.number] = epoch
        if not first:
            first += now, self._steps
            epoch.first_wait += now - asked
            self.report()
        epoch.later_seconds = now - first[0]
        epoch.trains = epoch.trains or (self._steps > first[1] and torch.is_grad_enabled())

    def report(self) -> None:
        while self._unsent:
            self._client.send("epoch", patience=0.1, **vars(self._unsent.popitem()[1]))
