"""Drawing indices at the moments, and with the RNG use, of torch's loader."""

from collections.abc import Iterator
from typing import Any

import torch

from flatload.loader.sampling.indices import SamplerPass
from flatload.loader.sampling.lengths import safe_length
from flatload.loader.settings import LoaderSettings

EXHAUSTED = object()


class IndexSchedule:
    """Draws a loader's indices. It is as far as the latest prefetched batch, not the last delivered one."""

    def __init__(self, settings: LoaderSettings, *, as_arrays: bool) -> None:
        self.drawn = 0
        self.exhausted = False
        self.draw_size = self.start = 0
        """The `size` and `start` of the next pass, as `SamplerPass` takes them."""
        self._settings = settings
        self._as_arrays = as_arrays
        self._indices: SamplerPass | None = None
        self.batches: Iterator[Any] = iter(())
        self._lengths: dict[int, int | None] = {}

    def begin(self) -> None:
        """Begin a pass, as `iter(sampler)` does in torch's loader."""
        self._indices = SamplerPass(
            self._settings.index_sampler, as_arrays=self._as_arrays, size=self.draw_size, start=self.start
        )
        self.batches = self._indices.batches
        self.drawn, self.exhausted = 0, False

    def draw_base_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._settings.generator).item())

    def draw(self) -> Any:
        index = next(self.batches, EXHAUSTED)
        if index is EXHAUSTED:
            self.exhausted, self.batches = True, iter(())
        else:
            self.drawn += 1
        return index

    def iterator(self) -> Iterator[Any] | None:
        """Return the iterator of the user's sampler, if the pass has one."""
        return self._indices.iterator() if self._indices else None

    def close(self) -> None:
        """Release the permutation, or whatever the user's iterator holds."""
        self._indices, self.batches = None, iter(())

    def _length(self, sampler: Any) -> int | None:
        if id(sampler) not in self._lengths:
            self._lengths[id(sampler)] = safe_length(sampler, self._settings.spec.dataset)
        return self._lengths[id(sampler)]

    def known_samples(self) -> int | None:
        """Return the number of samples in a pass, if it is known."""
        return self._length(self._settings.sampler) if self._settings.batch_size else None

    def is_last(self, drawn: int) -> bool:
        """Whether a pass is known to have no more batches than this, though its sampler has yet to say so."""
        if self.draw_size:
            return 0 < (self._length(self._settings.index_sampler.sampler) or 0) <= drawn * self.draw_size  # type: ignore[attr-defined]
        return not self._settings.spec.iterable and 0 < (self._length(self._settings.index_sampler) or 0) <= drawn
