"""Making one batch, in whichever process or thread."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flatload.loader import batches
from flatload.loader.direct import Direct
from flatload.loader.settings import Work

ENDED = object()


class Fetcher:
    def __init__(self, work: Work, allocate: batches.Allocate | None = None) -> None:
        self.iterator: Iterator[Any] | None = None
        self.ended = False
        """An iterable dataset has run out."""
        self.before_collate: Callable[[], None] | None = None
        self._work = work
        self._allocate = allocate
        self._direct = Direct.of(work)

    def begin(self) -> None:
        if self._work.iterable:
            self.iterator, self.ended = iter(self._work.dataset), False

    def fetch(self, index: Any) -> Any:
        """The batch, or ENDED."""
        work = self._work
        if self._direct and (rows := self._direct.rows(index)) is not None:
            batch = self._direct.gather(rows)
        else:
            samples = self._take(index) if work.iterable else self._look_up(index)
            if samples is ENDED:
                return ENDED
            if self.before_collate:
                self.before_collate()
            try:
                batch = work.collate_fn(samples)
            except StopIteration:
                if not work.iterable:
                    raise
                self.ended = True
                return ENDED
        return batches.cast_fields(batch, work.cast, self._allocate) if work.cast else batch

    def _look_up(self, index: Any) -> Any:
        dataset = self._work.dataset
        if not self._work.batched:
            return dataset[index]
        if self._direct and isinstance(index, np.ndarray):
            index = index.tolist()
        if getitems := getattr(dataset, "__getitems__", None):
            return getitems(index)
        return [dataset[key] for key in index]

    def _take(self, index: Any) -> Any:
        if self.ended or self.iterator is None:
            return ENDED
        if not self._work.batched:
            sample = next(self.iterator, ENDED)
            self.ended = sample is ENDED
            return sample
        samples = []
        for _ in index:
            if (sample := next(self.iterator, ENDED)) is ENDED:
                self.ended = True
                break
            samples.append(sample)
        return ENDED if not samples or (self.ended and self._work.drop_last) else samples
