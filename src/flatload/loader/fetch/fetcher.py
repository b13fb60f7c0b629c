"""Reading a batch's samples, and collating them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flatload.loader import events
from flatload.loader.fetch import batches
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.settings import FetchSpec

ENDED = object()


class BatchFetcher:
    """Turns indices into a batch. Every kind of worker uses one, and so does a loader without workers."""

    def __init__(self, spec: FetchSpec, allocate: batches.Allocate | None = None) -> None:
        self.iterator: Iterator[Any] | None = None
        self.ended = False
        """True once an iterable dataset has run out."""
        self.before_collate: Callable[[], None] | None = None
        self._spec = spec
        self._allocate = allocate
        self._direct = DirectIndexer.of(spec)

    def begin(self) -> None:
        if self._spec.iterable:
            self.iterator, self.ended = iter(self._spec.dataset), False

    def fetch(self, index: Any) -> Any:
        """Return the batch for these indices, or ENDED if an iterable dataset has run out."""
        spec = self._spec
        for listener in events.listeners:
            listener.fetch_starting(spec.collate_fn, self.iterator)
        if self._direct and (rows := self._direct.rows(index)) is not None:
            batch = self._direct.gather(rows)
        else:
            samples = self._take(index) if spec.iterable else self._look_up(index)
            if samples is ENDED:
                return ENDED
            if self.before_collate:
                self.before_collate()
            try:
                batch = spec.collate_fn(samples)
            except StopIteration:
                if not spec.iterable:
                    raise
                self.ended = True
                return ENDED
        return batches.cast_fields(batch, spec.cast, self._allocate) if spec.cast else batch

    def _read(self, key: Any = None, *, many: bool = False) -> Any:
        """Read from the dataset: a stream's next sample (or ENDED), one sample by key, or `many` by a list of keys."""
        if self.iterator is not None:
            return next(self.iterator, ENDED)
        return self._spec.dataset.__getitems__(key) if many else self._spec.dataset[key]

    def _look_up(self, index: Any) -> Any:
        if not self._spec.batched:
            return self._read(index)
        if self._direct and isinstance(index, np.ndarray):
            index = index.tolist()
        if getattr(self._spec.dataset, "__getitems__", None):
            return self._read(index, many=True)
        return [self._read(key) for key in index]

    def _take(self, index: Any) -> Any:
        if self.ended or self.iterator is None:
            return ENDED
        if not self._spec.batched:
            sample = self._read()
            self.ended = sample is ENDED
            return sample
        samples = []
        for _ in index:
            if (sample := self._read()) is ENDED:
                self.ended = True
                break
            samples.append(sample)
        return ENDED if not samples or (self.ended and self._spec.drop_last) else samples
