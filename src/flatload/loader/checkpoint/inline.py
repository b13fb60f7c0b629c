"""Saving and restoring the dataset of a loader that has no workers.

An iterable dataset is restored as a worker is, by reading forward from a trial or from the start of the epoch. A
map-style one is restored from a snapshot as of the last batch, since its augmentations draw from RNGs that the model
has used in between, and the trials tell whether such snapshots are complete.
"""

import functools
from collections.abc import Callable
from typing import Any

from flatload._signals import ordinary
from flatload.loader.checkpoint import checks, experiment, restore, snapshots
from flatload.loader.checkpoint.checks import Comparison
from flatload.loader.checkpoint.experiment import Finding
from flatload.loader.checkpoint.recording import Recording, Trackers
from flatload.loader.checkpoint.restore import Way
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.sampling import plain_indices
from flatload.loader.settings import LoaderSettings
from flatload.objects import rngs
from flatload.objects.changes import ChangeTracker, name_of
from flatload.objects.fingerprints import MOST_BYTES
from flatload.objects.state import from_portable, is_same_state, state_of, to_portable
from flatload.objects.walk import instance_dict

_SECONDS_BETWEEN_TRIALS = 0.2


class InlineDataset:
    """Fetches batches in this process, and is a `Replayable`. A trial also has its batch's indices and digest."""

    def __init__(self, settings: LoaderSettings, fetcher: BatchFetcher) -> None:
        spec = self._spec = settings.spec
        self._fetcher, self._lasting = fetcher, settings.lasting
        trackers = settings.lasting.of(Trackers)
        self._tracker = trackers.get("dataset", spec.dataset, lambda: snapshots.track(spec))
        self._changes = trackers.get("changes", spec.dataset, lambda: ChangeTracker(is_alone=False))
        self._snapshots = Snapshotter(spec, fetcher, self._tracker, self._changes, in_worker=False)
        self._finding = Finding(None)
        self._forgets: list[str] | None = None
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
            self._changes.watch(self._snapshots.begin_pass)
        else:
            self._snapshots.begin_pass()

    def fetch(self, index: Any) -> Any:
        past, fetch = self._past, self._fetcher.fetch
        past.position += 1
        before = past.snapshot_if_due(self._before_trial)
        if before is None and not self._spec.iterable:
            return fetch(index)
        if before is not None or past.position == 1:
            fetch = functools.partial(self._changes.watch, fetch)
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
        if not self._snapshots.resumable or self._fetcher.ended or self._snapshots.is_too_early:
            return None
        return {**self._take(), "epochs": self._epochs()}

    def _note(self, index: Any, before: Any, outcome: Any) -> None:
        digest = checks.digest_outcome(outcome)
        # The indices may be a generator.
        if before is not None and not plain_indices.why_unsaved(saved := plain_indices.encode(index)):
            self._past.add_trial(before, saved, digest)
        if self._spec.iterable:
            self._index = index
            self._past.add_check(digest)

    def save(self, position: int, most_bytes: int = MOST_BYTES) -> SlotState:
        """Return the state as of a position. It is one behind if Ctrl-C came while a batch was being fetched."""
        is_current = position == self._past.position
        has_snapshot = self._snapshots.resumable or self._fetcher.ended
        is_usable = has_snapshot and (not self._spec.iterable or (is_current and position > 0))
        snapshot = to_portable(self._snapshots.take(most_bytes=most_bytes)) if is_usable else None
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
        self._snapshots.restore(from_portable(way.snapshot), () if self._starts_clean(way) else self._finding.keep)
        self._prepare = self._past.rng_log.replayer(self._past.position)

    def step(self, position: int) -> Any:
        self._prepare(position)
        index = next((trial[2] for trial in self._past.trials if trial[0] == position), self._index)
        return self._fetch_again(plain_indices.decode(index))

    def _fetch_again(self, index: Any) -> Any:
        try:
            return self._fetcher.fetch(index)
        except ordinary(Exception) as error:
            return error

    def _experiment(self, snapshot: Any) -> None:
        """Find out what a restore of this snapshot is to leave alone."""
        indices = [trial[2] for trial in self._past.trials] or [self._index] * self._spec.iterable
        indices = list(map(plain_indices.decode, indices))
        self._finding = experiment.run(self._snapshots, snapshot, indices, self._fetch_again)
        self._forgets = snapshots.left_behind(snapshot) if self._finding.forgets else None

    def _starts_clean(self, way: Way) -> bool:
        """Whether a way fills again what a snapshot forgets, by reading the dataset's first pass from its start."""
        return self._finding.forgets and way.snapshot is self._origin and not snapshots.changes_in(way.snapshot)

    def _attempt(self, way: Way) -> Comparison:
        comparison = restore.replay(self, way)
        comparison.forgets = None if self._starts_clean(way) else self._forgets
        if self._spec.iterable:  # Any other dataset goes on from its latest snapshot, and not from a trial's.
            comparison.forgets = self._snapshots.lost_rngs() or comparison.forgets
        if not way.checks:
            comparison.require_no_error(has_ended=self._fetcher.ended)
        return comparison

    def _find_settings(self, saved: SlotState, *, is_between_epochs: bool) -> bool:
        """Have the restore leave alone what the program has set. Return whether the state has it otherwise."""
        is_reused = self._changes.has_begun
        self._snapshots.find_rngs(afresh=False)
        taken: list[Any] = [self._origin, *(trial[1] for trial in self._past.trials), saved.snapshot]
        changes = {place: change for one in taken if one for place, change in snapshots.changes_in(one).items()}
        return self._changes.find_settings(changes, is_between_epochs=is_between_epochs, is_reused=is_reused)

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
        self._find_settings(saved, is_between_epochs=False)
        with rngs.globals_preserved():
            if self._spec.iterable and self._origin is not None:
                self._experiment(from_portable(recent.snapshot if recent else self._origin))
                ways = recent, self._past.way(self._origin, 1, saved.position), trials if latest else ()
                attempts = restore.restore(*ways, is_stale=lambda way: way is recent and self._was_changed(latest))
                comparison, was_reread, trusts_latest = restore.run(attempts, self._attempt)
                if trusts_latest:
                    self._snapshots.restore(latest, self._finding.keep)
            else:
                comparison, was_reread = self._go_to_latest(latest, trials), False
        self._conclude(comparison, was_reread=was_reread)
        if saved.interrupted and latest and (latest["owned"] or latest["dataset"] is not None or latest.get("changes")):
            self._lasting.warn_once(
                "inexact",
                f"{checks.RESUMING} The state was saved while a batch was being read, which had advanced the dataset's "
                f"own RNGs or state. No sample is lost or repeated, but random augmentations differ from an unbroken "
                f"run's.",
            )

    def _go_to_latest(self, latest: Any, trials: list[Way]) -> Comparison:
        """Restore a snapshot of the saved position, once the trials have tested it."""
        self._experiment(latest)
        comparison = Comparison(forgets=self._forgets)
        if comparison.exact:  # Otherwise the experiment has changed the trials' samples.
            # Nothing has tested a change that came after the last trial, unless the experiment has made it again.
            tested = set(map(name_of, self._changes.changed()))
            tested.update(*(snapshots.left_behind(way.snapshot) for way in trials))
            comparison = restore.run(restore.restore(None, None, trials), self._attempt).comparison
            if trials and comparison.exact:
                comparison.forgets = [name for name in snapshots.left_behind(latest) if name not in tested] or None
        self._snapshots.restore(latest, self._finding.keep)
        comparison.forgets = self._snapshots.lost_rngs() or comparison.forgets
        return comparison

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
            has_news = self._find_settings(saved, is_between_epochs=True)
            if not self._spec.iterable:
                # The caller may have told the dataset of the new epoch, and so changed its samples.
                trials = [way for way in trials if way.snapshot["epochs"] == self._epochs()]
                comparison = self._go_to_latest(snapshot, [] if has_news else trials)
            else:
                comparison = self._go_past_end(snapshot, None if has_news else recent)
        self._conclude(comparison)

    def _go_past_end(self, snapshot: Any, recent: Way | None) -> Comparison:
        self._experiment(snapshot)
        # Reading the end of the pass again is the surest way to leave the dataset as a for loop did.
        if recent and (comparison := self._attempt(recent)).exact:
            self._tracker.restore(snapshot.get("attributes"))
            return comparison
        self._undo()
        self._snapshots.restore({**snapshot, "ended": True}, self._finding.keep)
        return Comparison(unsaved=snapshots.unsaved_by(snapshot), forgets=self._forgets)

    def _conclude(self, comparison: Comparison, *, was_reread: bool = False) -> None:
        self._undo, self._changes.settings = tuple, ()
        checks.conclude(comparison, self._lasting, checks.RESUMING, iterable=self._spec.iterable, was_reread=was_reread)
