"""What a worker must hand on for another to make the same batches: taking it, and keeping track of it."""

import pickle
import time
from dataclasses import dataclass, field
from typing import Any, Self

from flatload.loader.fetcher import Fetcher
from flatload.loader.portable import from_portable, is_stateful, load_into, state_of, to_portable
from flatload.loader.settings import Work
from flatload.objects import generators

# A snapshot costs more than a tiny batch, so it is taken this often, and the batches since are fetched again.
_SECONDS = 0.2
_BATCHES = 64
_OVERHEAD = 0.03


class Snapshots:
    """The side of the process that fetches."""

    def __init__(self, work: Work, fetcher: Fetcher, *, in_worker: bool) -> None:
        self._work, self._fetcher, self._in_worker = work, fetcher, in_worker
        self._owned: generators.Owned | None = None
        self._look_again = 0.0
        self._cost = self._busy = 0.0
        self._batches = 0

    @property
    def resumable(self) -> bool:
        """Whether a snapshot can be taken in the middle of an epoch."""
        return not self._work.iterable or is_stateful(self._work.dataset) or is_stateful(self._fetcher.iterator)

    def due(self, seconds: float) -> bool:
        """Count a batch that took this long."""
        self._busy += seconds
        self._batches += 1
        # A stream may not give the same items twice, so its state is saved as often as can be afforded.
        wanted = self._busy >= _SECONDS or self._batches >= _BATCHES or self._work.iterable
        return wanted and self._busy * _OVERHEAD >= self._cost and self.resumable

    def _find_generators(self, *, afresh: bool) -> generators.Owned:
        """A dataset may make one on first use, so look again as often as can be afforded."""
        started = time.monotonic()
        if self._owned is None or afresh or started > self._look_again:
            self._owned = generators.Owned({"loader": self._work}, in_worker=self._in_worker)
            self._look_again = started + (time.monotonic() - started) / _OVERHEAD
        return self._owned

    def take(self, *, begun: bool = True, last: bool = False, with_dataset: bool = True) -> dict[str, Any]:
        """`begun` is False before an epoch's `iter(dataset)`. `last` says that this worker will take no other."""
        owned, started = self._find_generators(afresh=last), time.monotonic()
        dataset, iterator = self._work.dataset, self._fetcher.iterator
        snapshot = {
            "globals": generators.get_globals() if self._in_worker else None,
            "owned": owned.get(),
            "begun": begun,
            "ended": begun and self._fetcher.ended,
            "dataset": state_of(dataset) if with_dataset else None,
            "iterator": state_of(iterator) if begun and iterator is not dataset else None,
        }
        self._cost, self._busy, self._batches = time.monotonic() - started, 0.0, 0
        return snapshot

    def restore(self, snapshot: dict[str, Any] | None) -> None:
        """Begin an epoch, or go on with the snapshot's. Call it after `worker_init_fn`."""
        if snapshot is None:
            self._fetcher.begin()
            return
        load_into(self._work.dataset, snapshot["dataset"])
        if snapshot["ended"]:
            self._fetcher.ended = True
        elif snapshot["begun"]:
            self._fetcher.begin()
            load_into(self._fetcher.iterator, snapshot["iterator"])
        if snapshot["globals"] is not None:
            generators.set_globals(snapshot["globals"])
        self._find_generators(afresh=True).set(snapshot["owned"])
        if not snapshot["begun"]:
            self._fetcher.begin()


@dataclass
class Progress:
    """Where one worker is: its last snapshot, and the batches that it has made since."""

    snapshot: bytes | None = None
    """Pickled, and None for a worker as it starts."""
    count: int = 0
    indices: list[Any] = field(default_factory=list)
    """One for each of those batches. An iterable dataset's are all alike, so only the first is kept."""
    _saved: dict[str, Any] | None = None

    def advance(self, index: Any, snapshot: bytes | None, *, iterable: bool) -> None:
        if snapshot is not None:
            self.snapshot, self.count, self.indices, self._saved = snapshot, 0, [], None
        else:
            self.count += 1
            if not iterable or not self.indices:
                self.indices.append(index)

    def copy(self) -> Self:
        return type(self)(self.snapshot, self.count, list(self.indices))

    def save(self) -> dict[str, Any]:
        """Frameworks ask after every batch, so nothing is converted twice."""
        if self._saved is None:
            self._saved = {"snapshot": self.snapshot and to_portable(pickle.loads(self.snapshot)), "indices": []}
        converted = self._saved["indices"]
        converted += map(to_portable, self.indices[len(converted) :])
        return {"snapshot": self._saved["snapshot"], "count": self.count, "indices": list(converted)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        saved = from_portable(saved)
        return cls(saved["snapshot"] and pickle.dumps(saved["snapshot"]), saved["count"], saved["indices"])
