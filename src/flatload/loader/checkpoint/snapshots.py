"""Snapshots: the RNG and dataset states that another worker needs to continue with the same batches."""

import time
from typing import Any

from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.settings import FetchSpec
from flatload.objects import rngs
from flatload.objects.state import is_stateful, load_into, state_of

# A snapshot costs more than a tiny batch, so it is taken only this often. A restore fetches the later batches again.
_SECONDS = 0.2
_BATCHES = 64
_OVERHEAD = 0.03


class Snapshotter:
    """Takes and restores snapshots, in the process that fetches."""

    def __init__(self, spec: FetchSpec, fetcher: BatchFetcher, *, in_worker: bool) -> None:
        self._spec, self._fetcher, self._in_worker = spec, fetcher, in_worker
        self._owned: rngs.OwnedRngs | None = None
        self._look_again = 0.0
        self._cost = self._busy = 0.0
        self._batches = 0

    @property
    def resumable(self) -> bool:
        """Whether a snapshot can be taken in the middle of an epoch."""
        return not self._spec.iterable or is_stateful(self._spec.dataset) or is_stateful(self._fetcher.iterator)

    def due(self, seconds: float) -> bool:
        """Count a batch that took `seconds`, and return whether a snapshot is due."""
        self._busy += seconds
        self._batches += 1
        # A stream may not give the same items twice, so its state is saved as often as can be afforded.
        wanted = self._busy >= _SECONDS or self._batches >= _BATCHES or self._spec.iterable
        return wanted and self._busy * _OVERHEAD >= self._cost and self.resumable

    def _find_rngs(self, *, afresh: bool) -> rngs.OwnedRngs:
        """Find the dataset's RNGs. It may create one on first use, so search again as often as is affordable."""
        started = time.monotonic()
        if self._owned is None or afresh or started > self._look_again:
            self._owned = rngs.OwnedRngs({"loader": self._spec}, in_worker=self._in_worker)
            self._look_again = started + (time.monotonic() - started) / _OVERHEAD
        return self._owned

    def take(self, *, begun: bool = True, last: bool = False, with_dataset: bool = True) -> dict[str, Any]:
        """Take a snapshot. `begun` is False before an epoch's `iter(dataset)`, and `last` marks a worker's last."""
        owned, started = self._find_rngs(afresh=last), time.monotonic()
        dataset, iterator = self._spec.dataset, self._fetcher.iterator
        snapshot = {
            "globals": rngs.get_global_states() if self._in_worker else None,
            "owned": owned.get(),
            "begun": begun,
            "ended": begun and self._fetcher.ended,
            "dataset": state_of(dataset) if with_dataset else None,
            "iterator": state_of(iterator) if begun and iterator is not dataset else None,
        }
        self._cost, self._busy, self._batches = time.monotonic() - started, 0.0, 0
        return snapshot

    def restore(self, snapshot: dict[str, Any] | None) -> None:
        """Continue a snapshot's epoch, or begin a new one if it is None. Call it after `worker_init_fn`."""
        if snapshot is None:
            self._fetcher.begin()
            return
        load_into(self._spec.dataset, snapshot["dataset"])
        if snapshot["ended"]:
            self._fetcher.ended = True
        elif snapshot["begun"]:
            self._fetcher.begin()
            load_into(self._fetcher.iterator, snapshot["iterator"])
        if snapshot["globals"] is not None:
            rngs.set_global_states(snapshot["globals"])
        self._find_rngs(afresh=True).set(snapshot["owned"])
        if not snapshot["begun"]:
            self._fetcher.begin()
