"""In a worker process: the snapshots and digests that it sends with its batches, and its replay of another's."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

from flatload._signals import ordinary
from flatload.ipc.pickler import compact_dumps
from flatload.loader.checkpoint import checks, experiment, restore, snapshots
from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.progress import WorkerWay
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.settings import FetchSpec
from flatload.loader.tasks import ReadPlan
from flatload.objects.changes import ChangeTracker
from flatload.objects.digests import Digest


class WorkerRecorder:
    """A `Replayable`. `fetch_again` returns a batch, ENDED, or the exception that was raised."""

    has_snapshot = False
    """Whether it has sent a snapshot from the middle of the pass, which a replacement could check."""
    _tracks_changes = True

    def __init__(self, spec: FetchSpec, fetcher: BatchFetcher, fetch_again: Callable[[Any, Any], Any]) -> None:
        changes = ChangeTracker(is_alone=True) if self._tracks_changes else None
        self.snapshots = Snapshotter(spec, fetcher, snapshots.track(spec), changes, in_worker=True)
        self._iterable, self._fetcher, self._fetch_again = spec.iterable, fetcher, fetch_again
        self._dumps = compact_dumps()
        self._is_unsaveable = self._has_sent_end = self._has_failed = False
        self._sparing = checks.SparingDigests()

    @property
    def resumable(self) -> bool:
        return self.snapshots.resumable and not (self._is_unsaveable and self._iterable)

    def origin(self, *, search: bool = False) -> bytes | None:
        """Take the snapshot before a pass."""
        self._has_sent_end = False
        return self._take(begun=False, search=search)

    def after_batch(self, seconds: float, *, has_ended: bool, is_wanted: bool) -> bytes | None:
        """Count a batch that took `seconds`, and take a snapshot if one is due or wanted."""
        is_due = self.snapshots.due(seconds)
        if has_ended and not self._has_sent_end:
            self._has_sent_end = True
            return self._take(search=True)
        if not (is_due or is_wanted) or self._fetcher.ended or not self.resumable or self.snapshots.is_too_early:
            return None
        search, self.has_snapshot = is_wanted and not self.has_snapshot, True
        return self._take(search=search)

    def _take(self, *, begun: bool = True, search: bool) -> bytes | None:
        try:
            return self._dumps(self.snapshots.take(begun=begun, search=search))
        except ordinary(Exception) as error:
            # torch never asks a dataset for its state, so a failure here must not end the run.
            is_origin = not begun or self._fetcher.ended
            self._is_unsaveable |= not is_origin
            if self._iterable and not is_origin:
                return None
            snapshot = self.snapshots.take(begun=begun, with_state=False)
            return self._dumps(snapshot if is_origin else {**snapshot, "error": f"{type(error).__name__}: {error}"})

    def digest(self, outcome: Any, samples: int) -> Digest | None:
        """A stream may go astray at any batch. Other datasets are checked after a snapshot, and as is affordable."""
        if self._iterable or self.snapshots.batches < checks.checks_wanted(samples):
            return checks.digest_outcome(outcome)
        return self._sparing.digest(outcome)

    def own_states(self) -> bytes:
        return self._dumps(self.snapshots.own_states())

    def restore(self, way: WorkerWay) -> None:
        self._way, self._indices = way, itertools.cycle(way.indices) if self._iterable else iter(way.indices)
        snapshot = pickle.loads(way.snapshot) if way.snapshot else None
        self._unsaved = snapshots.unsaved_by(snapshot) if snapshot and way.start else []
        indices = []
        if way.experiments and snapshot and way.start:
            places = range(way.start + 1, way.position + 1)
            indices = (
                list(way.indices)
                if self._iterable
                else [index for place, index in zip(places, way.indices, strict=False) if place not in way.fatal]
            )
        finding = experiment.run(self.snapshots, snapshot, indices, lambda index: self._fetch_again(index, None))
        self._forgets = snapshots.left_behind(snapshot) if snapshot and finding.forgets else None
        self.snapshots.restore(snapshot, finding.keep)

    def step(self, position: int) -> Any:
        if position in self._way.restarts:
            return self.snapshots.begin_pass()
        fatal = self._way.fatal.get(position)
        outcome = self._fetch_again(next(self._indices), fatal and ReadPlan(fatal=dict.fromkeys(fatal, "")))
        self._has_failed = isinstance(outcome, Exception)
        return outcome

    def replay(self, way: WorkerWay) -> Comparison:
        try:
            comparison = restore.replay(self, way)
        except ordinary(Exception) as error:  # It came from load_state_dict() or iter().
            (comparison := Comparison()).fail(error)
            return comparison
        if self._iterable and not way.checks:
            comparison.require_no_error(has_ended=self._has_failed or self._fetcher.ended)
        if not checks.has_batches(way.checks):
            comparison.unsaved = self._unsaved
        comparison.forgets = self.snapshots.lost_rngs() or self._forgets
        return comparison


class NoRecorder(WorkerRecorder):
    """Where each sample is seeded, a replacement needs nothing of the worker's past."""

    has_snapshot = True
    _tracks_changes = False

    def _take(self, *, begun: bool = True, search: bool) -> None:
        return None

    def digest(self, outcome: Any, samples: int) -> Digest | None:
        return self._sparing.digest(outcome)
