"""Saving and restoring the dataset of a loader that has no workers.

An iterable dataset is restored as a worker is, by reading forward from a trial or from the start of the epoch. A
map-style one is restored from a snapshot as of the last batch, since its augmentations draw from RNGs that the model
has used in between, and the trials tell whether such snapshots are complete.
"""

from collections.abc import Callable
from typing import Any

from flatload._signals import ordinary, suppress
from flatload.loader.checkpoint import checks, restore, snapshots
from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.recording import Recording, Trackers
from flatload.loader.checkpoint.restore import Way
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.state import from_portable, is_same_state, state_of, to_portable
from flatload.objects.walk import instance_dict

_SECONDS_BETWEEN_TRIALS = 0.2


class InlineDataset:
    """Fetches batches in this process, and is a `Replayable`. A trial also has its batch's indices and digest."""

    def __init__(self, settings: LoaderSettings, fetcher: BatchFetcher) -> None:
        spec = self._spec = settings.spec
        self._fetcher, self._lasting = fetcher, settings.lasting
        self._tracker = settings.lasting.of(Trackers).get("dataset", spec.dataset, lambda: snapshots.track(spec))
        self._snapshots = Snapshotter(spec, fetcher, self._tracker, in_worker=False)
        self._origin: Any = None
        self._index: Any = None
        self._past = Recording(_SECONDS_BETWEEN_TRIALS)
        self._undo: Callable[[], object] = tuple
        """While it resumes: takes back what an attempt has done to the dataset."""

    @property
    def position(self) -> int:
        return self._past.position

    def _take(self, **options: bool) -> Any:
        return to_portable({**self._snapshots.take(**options), "globals": rngs.get_global_states()})

    def begin(self) -> None:
        self._past = Recording(_SECONDS_BETWEEN_TRIALS)
        if self._spec.iterable:
            try:
                self._origin = self._take(begun=False)
            except ordinary(Exception):  # It may have no state before its first pass.
                self._origin = self._take(begun=False, with_state=False)
        self._snapshots.begin_pass()

    def fetch(self, index: Any) -> Any:
        past, fetch = self._past, self._fetcher.fetch
        past.position += 1
        before = past.snapshot_if_due(self._before_trial)
        if before is None and not self._spec.iterable:
            return fetch(index)
        try:
            outcome = past.rng_log.record(past.position, fetch, index) if self._spec.iterable else fetch(index)
        except Exception as error:
            self._note(index, before, error)
            raise
        self._note(index, before, outcome)
        return outcome

    def _epochs(self) -> dict[str, int]:
        attributes = instance_dict(self._spec.dataset).items()
        return {name: value for name, value in attributes if "epoch" in name and type(value) is int}

    def _before_trial(self) -> Any:
        if not self._snapshots.resumable or self._fetcher.ended:
            return None
        return {**self._take(), "epochs": self._epochs()}

    def _note(self, index: Any, before: Any, outcome: Any) -> None:
        digest = checks.digest_outcome(outcome)
        if before is not None:
            with suppress(Exception):  # The indices may be a generator.
                self._past.add_trial(before, to_portable(index), digest)
        if self._spec.iterable:
            self._index = index
            self._past.add_check(digest)

    def save(self, position: int) -> SlotState:
        """Return the state as of a position. It is one behind if Ctrl-C came while a batch was being fetched."""
        is_current = position == self._past.position
        has_snapshot = self._snapshots.resumable or self._fetcher.ended
        is_usable = has_snapshot and (not self._spec.iterable or (is_current and position > 0))
        snapshot = to_portable(self._snapshots.take()) if is_usable else None
        return SlotState(
            snapshot,
            count=0 if snapshot else position,
            resumable=has_snapshot,
            position=position,
            origin=self._origin and (0, self._origin),
            indices=[to_portable(self._index)] if position and self._spec.iterable else [],
            interrupted=not is_current,
            **self._past.save(position),
        )

    def restore(self, way: Way) -> None:
        self._undo()
        if way.snapshot is not self._origin and self._origin is not None:
            self._tracker.restore(self._origin.get("attributes"))
        self._snapshots.restore(from_portable(way.snapshot))
        self._prepare = self._past.rng_log.replayer(self._past.position)

    def step(self, position: int) -> Any:
        self._prepare(position)
        index = next((trial[2] for trial in self._past.trials if trial[0] == position), self._index)
        try:
            return self._fetcher.fetch(from_portable(index))
        except ordinary(Exception) as error:
            return error

    def _attempt(self, way: Way) -> Comparison:
        comparison = restore.replay(self, way)
        if not way.checks:
            comparison.require_no_error(has_ended=self._fetcher.ended)
        return comparison

    def _load(self, saved: SlotState) -> tuple[Way | None, list[Way]]:
        """Return the way from the earliest trial to the saved position, and the trials alone."""
        past = self._past
        past.load(saved.position, saved)
        self._origin, self._index = saved.origin and saved.origin[1], next(iter(saved.indices), None)
        self._undo = self._tracker.rewind()
        trials = [Way(snapshot, place - 1, place, {place: digest}) for place, snapshot, _, digest in past.trials]
        return past.way(trials[0].snapshot, trials[0].position, past.position) if trials else None, trials

    def resume(self, saved: SlotState) -> None:
        """Continue a saved epoch. The global RNGs belong to the caller, and are left unchanged."""
        (recent, trials), latest = self._load(saved), from_portable(saved.snapshot)
        attempts = restore.restore(None, None, trials)
        if self._spec.iterable and self._origin is not None:
            ways = recent, self._past.way(self._origin, 1, saved.position), trials if latest else ()
            attempts = restore.restore(*ways, is_stale=lambda way: way is recent and self._was_changed(latest))
        with rngs.globals_preserved():
            restored = restore.run(attempts, self._attempt)
            if restored.trusts_latest:
                self._snapshots.restore(latest)
        self._conclude(restored.comparison, was_reread=restored.was_reread)
        if saved.interrupted and latest and (latest["owned"] or latest["dataset"] is not None):
            self._lasting.warn_once(
                "inexact",
                f"{checks.RESUMING} The state was saved while a batch was being read, which had advanced the dataset's "
                f"own RNGs or state. No sample is lost or repeated, but random augmentations differ from an unbroken "
                f"run's.",
            )

    def _was_changed(self, latest: dict[str, Any]) -> bool:
        """Whether the saved state differs from the dataset's in a part that reading forward has left as it was."""
        states = from_portable(self._past.trials[0][1]["dataset"]), state_of(self._spec.dataset), latest["dataset"]
        earlier, now, saved = (state if isinstance(state, dict) else {} for state in states)
        same = (key for key, part in now.items() if is_same_state(part, earlier.get(key)))
        return any(not is_same_state(now[key], saved.get(key)) for key in same)

    def resume_after(self, saved: SlotState) -> None:
        """Restore what outlasts a finished epoch, before `begin`."""
        if not (snapshot := from_portable(saved.snapshot or (saved.origin and saved.origin[1]))):
            return
        attributes = snapshot.get("attributes")
        with rngs.globals_preserved(), self._tracker.keeping_settings(attributes):
            recent, trials = self._load(saved)
            if not self._spec.iterable:
                # The caller may have told the dataset of the new epoch, and so changed its samples.
                trials = [way for way in trials if way.snapshot["epochs"] == self._epochs()]
                comparison = restore.run(restore.restore(None, None, trials), self._attempt).comparison
                self._snapshots.restore(snapshot)
            # Reading the end of the pass again is the surest way to leave the dataset as a for loop did.
            elif recent and (comparison := self._attempt(recent)).exact:
                self._tracker.restore(attributes)
            else:
                self._undo()
                self._snapshots.restore({**snapshot, "ended": True})
                comparison = Comparison(unsaved=snapshots.unsaved_by(snapshot))
        self._conclude(comparison)

    def _conclude(self, comparison: Comparison, *, was_reread: bool = False) -> None:
        self._undo = tuple
        checks.conclude(comparison, self._lasting, checks.RESUMING, iterable=self._spec.iterable, was_reread=was_reread)
