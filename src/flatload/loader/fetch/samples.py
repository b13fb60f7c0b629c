"""Reading the samples of one batch of a map-style dataset: seeding each, and skipping or replacing the bad ones.

A sample's *position* is its place in the batch. Replacements take the positions beyond the batch's length.
"""

import math
import reprlib
import time
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch.utils.data import Subset

from flatload._errors import FlatloadError, WorkerCrashError, printable
from flatload._signals import ordinary
from flatload.loader.fetch.direct import reads_as
from flatload.loader.fetch.early_stack import EarlyStacker
from flatload.loader.options import LoaderOptions
from flatload.loader.sampling.indices import dealing
from flatload.loader.sampling.population import population
from flatload.loader.settings import FetchSpec, LoaderSettings
from flatload.loader.tasks import ReadPlan, SampleError
from flatload.objects import rngs
from flatload.objects.digests import digest
from flatload.objects.seeding import RngSeeder, derive_seed

# A reader's status is a few numbers, which for a worker process are in shared memory. These are their places.
# DEADLINE is in monotonic ns.
POSITION, DEADLINE = range(2)
STATUS_SIZE = 2
# In place of a position: no sample is being read, or all are, in one call.
NO_SAMPLE, ALL_SAMPLES = -1, -2
# What a seed is for, other than the attempt of that number at a sample.
_TOGETHER, _COLLATING = -1, -2
_MOST_ATTEMPTS = 100
_LONGEST_MESSAGE = 4000

_NO_PLAN = ReadPlan()

Status = list[int] | memoryview


@dataclass(frozen=True)
class ReadOptions:
    options: LoaderOptions
    stride: int = 1
    """The distance in the epoch from one of this rank's samples to its next."""
    substitutes: Sequence[Any] = ()

    @classmethod
    def of(cls, settings: LoaderSettings) -> Self:
        stride, _ = dealing(settings.index_sampler)
        if settings.options.on_error == "raise":
            return cls(settings.options, stride)
        return cls(settings.options, stride, population(settings.index_sampler, batched=settings.spec.batched))


def show_index(index: Any) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = shown.maxstring = shown.maxother = 256
    return printable(shown.repr(plain_index(index)))


def plain_index(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def reads_together(spec: FetchSpec) -> bool:
    """Whether a batch is read in one call. A Subset has `__getitems__` even if it only loops over `__getitem__`."""
    dataset = spec.dataset
    while reads_as(dataset, Subset):
        dataset = dataset.dataset
    return spec.batched and bool(getattr(dataset, "__getitems__", None))


class SampleReader:
    """Reads one batch at a time: `begin`, and then `read`."""

    def __init__(self, spec: FetchSpec, reading: ReadOptions, status: Status) -> None:
        self.seeder = RngSeeder({"loader": spec}) if reading.options.seeded else None
        self.failures: list[SampleError] = []
        self.warnings: dict[str, str] = {}
        self.note: str | None = None
        """Names the sample, if `read` has raised."""
        self.is_skippable: Callable[[Exception], bool] = lambda error: True
        self.early: EarlyStacker | None = None
        self._spec, self._reading, self._status = spec, reading, status
        self._on_error = reading.options.on_error
        self._patience = math.ceil((reading.options.sample_timeout or 0) * 1e9)
        self._is_plain = self._on_error == "raise" and not self._patience and self.seeder is None
        self._index: Any = None
        self._keys: Any = ()
        self._seed: tuple[int, int] | None = None
        self._fatal: Mapping[int, str] = {}

    def begin(self, index: Any, plan: ReadPlan | None) -> None:
        self.note, self._index = None, index
        if self._is_plain and plan is None and not self._fatal:
            return
        plan = plan or _NO_PLAN
        self._seed, self._fatal, self.failures = plan.seed, plan.fatal or {}, []
        if self._spec.batched and not isinstance(index, Sized):
            self._index = index = list(index)
        self._keys = [index] if not self._spec.batched else index if type(index) is np.ndarray else list(index)

    def read(self) -> Any:
        """Return what `collate_fn` is to be given."""
        if reads_together(self._spec):
            return self._read_together()
        if not self._is_plain:
            samples = self._survivors(self._read_sample)
            return samples if self._spec.batched else samples[0]
        dataset, status, samples = self._spec.dataset, self._status, []
        early = self.early if type(self._index) is list else None
        for status[POSITION], key in enumerate(self._index if self._spec.batched else [self._index]):
            try:
                samples.append(dataset[key])
            except Exception:
                self.note = _naming(key)
                raise
            if early and not early.move(samples, len(samples) - 1, len(self._index)):
                early = None
        return samples if self._spec.batched else samples[0]

    def take_remarks(self) -> tuple[Sequence[SampleError], dict[str, str] | None]:
        """Return the failures and the warnings since the last call."""
        if not self.failures and not self.warnings:
            return (), None
        remarks, self.failures, self.warnings = (self.failures, self.warnings), [], {}
        return remarks

    def read_again(self, position: int) -> Any:
        self.start(position)
        return self._spec.dataset[self._keys[position]]

    def start(self, position: int) -> None:
        """Say what is about to be done, and seed the RNGs for it. NO_SAMPLE is for collating."""
        self._status[POSITION] = position
        if self._patience:
            samples = 1 if position >= 0 else max(len(self._keys), 1)
            self._status[DEADLINE] = min(time.monotonic_ns() + self._patience * samples, 1 << 62)
        if self.seeder is not None:
            self.seeder.seed(self._seed_for(position))

    def _seed_for(self, position: int) -> int:
        assert self._seed is not None
        base_seed, first = self._seed
        if position < 0:
            return derive_seed(base_seed, first, _COLLATING if position == NO_SAMPLE else _TOGETHER)
        attempt, position = divmod(position, len(self._keys))
        return derive_seed(base_seed, first + position * self._reading.stride, attempt)

    def _read_sample(self, position: int, key: Any) -> Any:
        self._start_unless_fatal(position)
        return self._spec.dataset[key]

    def _start_unless_fatal(self, position: int) -> None:
        if position in self._fatal:
            raise WorkerCrashError(self._fatal[position])
        self.start(position)

    def _read_together(self) -> Any:
        """Call `__getitems__`. If that fails, find the bad samples one by one, and call it again without them."""
        if not self._fatal:
            try:
                return self._get_items(self._index)
            except ordinary(Exception) as error:
                if self._on_error == "raise" or not self.is_skippable(error):
                    raise
        with rngs.globals_preserved():
            probed = self._survivors(self._probe)
        try:
            return self._get_items([key for key, _ in probed] if self.failures else self._index)
        except ordinary(Exception) as error:
            # It may fail by chance, and by the same chance if it is seeded as before.
            are_lists = all(type(items) is list and len(items) == 1 for _, items in probed)
            if self._on_error == "raise" or not self.is_skippable(error) or not are_lists:
                raise
            self.note = None
            return [items[0] for _, items in probed]

    def _get_items(self, index: Any) -> Any:
        self.start(ALL_SAMPLES)
        try:
            return self._spec.dataset.__getitems__(index)
        except Exception:
            self.blame_all(index)
            raise

    def blame_all(self, index: Any) -> None:
        self.note = f"It was raised while reading the samples at indices {show_index(index)}."

    def _probe(self, position: int, key: Any) -> Any:
        self._start_unless_fatal(position)
        return key, self._spec.dataset.__getitems__([key])

    def _survivors(self, read: Callable[[int, Any], Any]) -> list[Any]:
        """Return the result of `read` for each sample, or for its replacement. It is empty only for an empty batch."""
        results = []
        for position, key in enumerate(self._keys):
            try:
                results.append(read(position, key))
            except ordinary(Exception) as error:
                self._fail(position, key, error)
                if self._on_error == "replace":
                    results.append(self._replacement(position, read))
        return results if results or not len(self._keys) else [self._replacement(0, read)]

    def _fail(self, position: int, key: Any, error: Exception) -> None:
        if self._on_error == "raise" or not self.is_skippable(error):
            self.note = _naming(key)
            raise error
        message = self._fatal.get(position) or "".join(traceback.format_exception_only(error)).strip()
        self.failures.append(SampleError(plain_index(key), message[:_LONGEST_MESSAGE]))

    def _replacement(self, position: int, read: Callable[[int, Any], Any]) -> Any:
        size = len(self._keys)
        for other in range(position + size, position + size * (_MOST_ATTEMPTS + 1), size):
            bad = {show_index(failure.index) for failure in self.failures}
            if not (candidates := self._reading.substitutes or self._known_candidates(bad)):
                break
            # Without sample seeding, the batch's indices are all that is the same in every run.
            seed = self._seed_for(other) if self._seed else derive_seed(_checksum(self._keys), other, 0)
            if show_index(key := candidates[seed % len(candidates)]) not in bad:
                try:
                    return read(other, key)
                except ordinary(Exception) as error:
                    self._fail(other, key, error)
        raise FlatloadError(
            f"The sample at index {show_index(self._keys[position])} can't be read, and neither can any that was "
            f"tried in its place, so there is no batch to give. Mend the dataset. The last error was: "
            f"{printable(self.failures[-1].message)}"
        )

    def _known_candidates(self, bad: set[str]) -> Sequence[Any]:
        """What a sampler of an unknown kind has shown itself to give: the rest of this batch."""
        if others := [key for key in self._keys if show_index(key) not in bad]:
            return others
        if type(plain_index(self._keys[0])) is not int or not isinstance(self._spec.dataset, Sized):
            return ()
        self.warnings["any sample"] = (
            "No sample of a batch could be read, so one was chosen from the whole dataset, which may be one that your "
            "sampler leaves out. To prevent that, hold samples out with torch.utils.data.Subset."
        )
        return range(len(self._spec.dataset))


def _naming(key: Any) -> str:
    return f"It was raised while reading the sample at index {show_index(key)}."


def _checksum(keys: Sequence[Any]) -> int:
    return zlib.crc32(repr(digest(list(map(plain_index, keys)))).encode())
