"""Reading a batch's samples, and collating them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from flatload._signals import ordinary
from flatload.loader import events
from flatload.loader.fetch import batches
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.fetch.samples import (
    ALL_SAMPLES,
    NO_SAMPLE,
    ReadOptions,
    SampleReader,
    Status,
    reads_together,
)
from flatload.loader.fetch.seed_check import SeedCheck
from flatload.loader.settings import FetchSpec
from flatload.loader.tasks import ReadPlan

ENDED = object()


class BatchFetcher:
    """Turns indices into a batch. Each worker has one, and so does a loader without workers."""

    def __init__(
        self,
        spec: FetchSpec,
        reading: ReadOptions,
        allocate: batches.Allocate | None = None,
        status: Status | None = None,
    ) -> None:
        self.iterator: Iterator[Any] | None = None
        self.ended = False
        """True once an iterable dataset has run out."""
        self.batches_of_pass = 0
        """The number of batches that an iterable dataset has been asked for."""
        self.describe_first_batch: Callable[[], Any] = dict
        self.after_first_batch: Any = None
        """What that function gave between the pass's first two batches."""
        self.before_collate: Callable[[], None] | None = None
        self.default_collate: Callable[[Any], Any] = default_collate
        """What to call if the loader's `collate_fn` is torch's default."""
        self.reader = SampleReader(spec, reading, [NO_SAMPLE, 0] if status is None else status)
        self._spec, self._reading, self._allocate = spec, reading, allocate
        self._direct: DirectIndexer | None = None
        self._check = SeedCheck(self.reader) if reading.options.seeded else None

    def begin(self) -> None:
        """Call it after `worker_init_fn`, and before each pass."""
        self._direct = DirectIndexer.of(self._spec)
        if self._spec.iterable:
            self.batches_of_pass, self.after_first_batch = 0, None
            self.iterator, self.ended = iter(self._spec.dataset), False
        elif self.reader.seeder is not None and self._spec.worker_init_fn is not None:
            self.reader.seeder.search()

    def fetch(self, index: Any, plan: ReadPlan | None = None) -> Any:
        """Return the batch for these indices, or ENDED if an iterable dataset has run out."""
        spec = self._spec
        for listener in events.listeners:
            listener.fetch_starting(spec.collate_fn, self.iterator)
        batch = self._gather(index, plan) if self._direct else None
        if batch is None:
            samples = self._take(index) if spec.iterable else self._look_up(index, plan)
            if samples is ENDED:
                return ENDED
            if self.before_collate:
                self.before_collate()
            self.reader.start(NO_SAMPLE)
            try:
                batch = (self.default_collate if spec.collate_fn is default_collate else spec.collate_fn)(samples)
            except StopIteration:
                if not spec.iterable:
                    raise
                self.ended = True
                return ENDED
        return batches.cast_fields(batch, spec.cast, self._allocate) if spec.cast else batch

    def _gather(self, index: Any, plan: ReadPlan | None) -> Any:
        """Index the dataset's arrays directly. Return None if the samples have to be read one by one."""
        assert self._direct is not None
        if plan is not None and plan.fatal:
            return None
        try:
            if (rows := self._direct.rows(index)) is None:
                return None
            batch = self._read(rows, plan, gather := functools.partial(self._gather_rows, rows))
            if self._check is not None and plan is not None and plan.is_trial:
                self._check.compare(batch, gather)
            return batch
        except ordinary(Exception):
            if self._reading.options.on_error == "raise":
                self.reader.blame_all(index)
                raise
            return None

    def _gather_rows(self, rows: Any) -> Any:
        assert self._direct is not None
        self.reader.start(ALL_SAMPLES)
        return self._direct.gather(rows, self._allocate)

    def _read(self, index: Any, plan: ReadPlan | None, read: Callable[[], Any]) -> Any:
        self.reader.begin(index, plan)
        result = read()
        if self._check is not None and self._check.missed_an_rng():
            self.reader.begin(index, plan)
            result = read()
        return result

    def _look_up(self, index: Any, plan: ReadPlan | None) -> Any:
        if self._direct and isinstance(index, np.ndarray):
            index = index.tolist()
        reader = self.reader
        samples = self._read(index, plan, reader.read)
        if self._check is not None and plan is not None and plan.is_trial and not reader.failures:
            if reads_together(self._spec):
                self._check.compare(samples, reader.read)
            elif not self._spec.batched or samples:
                first = samples[0] if self._spec.batched else samples
                self._check.compare(first, functools.partial(reader.read_again, 0))
        return samples

    def _take(self, index: Any) -> Any:
        if self.ended or self.iterator is None:
            return ENDED
        iterator, early, samples = self.iterator, self.reader.early, []
        self.batches_of_pass += 1
        if self.batches_of_pass == 2:
            self.after_first_batch = self.describe_first_batch()
        is_timed = self._reading.options.sample_timeout is not None
        self.reader.begin(index, None)
        for position, _ in enumerate(index if self._spec.batched else [None]):
            if is_timed:
                self.reader.start(position)
            if (sample := next(iterator, ENDED)) is ENDED:
                self.ended = True
                break
            samples.append(sample)
            # A generator usually holds a sample until it is asked for the next.
            if early and position and not early.move(samples, position - 1, len(index)):
                early = None
        if not samples or (self.ended and self._spec.drop_last):
            return ENDED
        return samples if self._spec.batched else samples[0]
