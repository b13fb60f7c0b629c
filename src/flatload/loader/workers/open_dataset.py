"""A worker process's copy of the dataset: setting it up as torch does, reading it, and capturing what it raises."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from flatload import _torch
from flatload._signals import ordinary
from flatload.loader.fetch.batches import Allocate
from flatload.loader.fetch.collate import serve_default_collate
from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.fetch.samples import DEADLINE, NO_SAMPLE, POSITION
from flatload.loader.settings import FetchSpec
from flatload.loader.tasks import ReadPlan, samples_in
from flatload.loader.workers import protocol
from flatload.memory import heap
from flatload.objects import rngs
from flatload.sharing.source import DatasetSource


class Failure(NamedTuple):
    kind: int
    error: bytes


class OpenDataset:
    def __init__(self, source: DatasetSource, setup: protocol.WorkerSetup, status: Any, allocate: Allocate) -> None:
        self.failure: Failure | None = None
        """What setting up or beginning the pass raised. As under torch, that takes the place of each batch."""
        self._shared = source.open(setup.id, may_share=setup.may_share)
        self._id, self._status, self.end_batch = setup.id, status, self._shared.end_batch
        self.spec: FetchSpec = self._shared.root
        heap.reuse_freed_memory()
        torch.set_num_threads(1)
        rngs.seed_worker(setup.base_seed, setup.id)
        _torch.become_worker(setup.id, setup.num_workers, setup.base_seed + setup.id, self.spec.dataset)
        # The fetcher comes first, to find the dataset's RNGs as a loader without workers would.
        self.fetcher = BatchFetcher(self.spec, setup.reading, allocate, status)
        self.fetcher.reader.is_skippable = lambda error: not self._shared.is_to_blame(error)
        if self.spec.worker_init_fn is not None:
            self.prepare(self.spec.worker_init_fn, setup.id)
        self._early = serve_default_collate(allocate)
        if self.spec.batched and self.spec.collate_fn is default_collate:
            self.fetcher.reader.early = self._early

    def prepare(self, step: Callable[..., object], *arguments: Any) -> None:
        self.failure = None
        try:
            step(*arguments)
        except ordinary(Exception) as error:
            self.failure = self.capture(error)

    def fetch(self, index: Any, plan: ReadPlan | None) -> Any:
        try:
            batch = self.fetcher.fetch(index, plan)
            self._shared.check()
            return batch
        finally:
            self._early.end_batch()
            self._status[POSITION], self._status[DEADLINE] = NO_SAMPLE, 0

    def fetch_again(self, index: Any, plan: ReadPlan | None) -> Any:
        """Return a batch that is only compared, or the exception that was raised."""
        try:
            return self.fetch(index, plan)
        except ordinary(Exception) as error:
            if (failure := self.capture(error)).kind == protocol.SHARING_FAILED:
                self.failure = failure
            return error
        finally:
            self.end_batch(samples_in(index))

    def capture(self, error: Exception) -> Failure:
        kind = protocol.SHARING_FAILED if self._shared.is_to_blame(error) else protocol.FAILED
        captured = _torch.capture_error(f"in DataLoader worker process {self._id}")
        try:
            return Failure(kind, pickle.dumps((captured, self.fetcher.reader.note)))
        except ordinary(Exception):  # Its class may be defined inside a function.
            try:
                raise RuntimeError(f"{type(error).__name__}: {error}") from error
            except ordinary(RuntimeError) as substitute:
                return self.capture(substitute)
