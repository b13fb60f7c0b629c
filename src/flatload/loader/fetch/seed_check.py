"""Checking that seeding fixes a dataset's samples, so that they don't depend on the worker that reads them."""

import time
from typing import Any

from flatload._errors import printable
from flatload._signals import suppress
from flatload.loader.fetch.samples import SampleReader
from flatload.objects.digests import digest

_OVERHEAD = 0.01
_MANY_RNGS = 100
_FALSE_HINTS = 8


class SeedCheck:
    def __init__(self, reader: SampleReader) -> None:
        assert reader.seeder is not None
        self._reader, self._seeder = reader, reader.seeder
        self._next_search = 0.0
        self._hints = _FALSE_HINTS
        if len(self._seeder) > _MANY_RNGS:
            reader.warnings["many rngs"] = (
                f'The dataset holds {len(self._seeder):,} RNGs, and seeding="sample" seeds them all before each '
                f"sample, at about 5 µs each. To make that fast, let its parts share one RNG."
            )

    def missed_an_rng(self) -> bool:
        """Whether the dataset has created an RNG since the last search. The batch must then be read again."""
        started = time.monotonic()
        is_prompt = not self._next_search or (self._hints > 0 and self._seeder.may_have_more())
        if not is_prompt and started < self._next_search:
            return False
        new = self._seeder.search()
        self._next_search = started + (time.monotonic() - started) / _OVERHEAD
        self._hints -= is_prompt and not new
        if new and not is_prompt:
            self._reader.warnings["late rng"] = (
                f"The dataset created the RNG {printable(new[0])} where that wasn't noticed at once, so some "
                f"samples may have drawn from it before it was seeded, and differ between runs. Create it in "
                f"__init__."
            )
        return bool(new)

    def compare(self, first: Any, read_again: Any) -> None:
        """Warn if `read_again()` doesn't give `first`."""
        with suppress(Exception):  # The first reading succeeded, and stands.
            before, after = dict(digest(first)), dict(digest(read_again()))
            if differing := [name for name in before | after if before.get(name) != after.get(name)]:
                self._reader.warnings["unseeded"] = (
                    f"The first sample was read twice with the same seeds, and sample{printable(differing[0])[:200]} "
                    f'differed. So despite seeding="sample", batches depend on the workers and differ between runs. '
                    f"The dataset may create an unseeded RNG for each sample, use one that flatload can't seed, such "
                    f"as OpenCV's, or keep a counter or a buffer. Derive those from torch.initial_seed(), which is "
                    f"each sample's own."
                )
