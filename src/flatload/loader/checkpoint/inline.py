"""Saving and restoring the dataset of a loader that has no worker processes.

Now and then a batch is made a *trial*: a snapshot is taken just before it, and its digest is kept. An iterable dataset
is restored as a worker is, by reading forward from a trial or from the start of the epoch. A map-style one is restored
from a snapshot as of the last batch, since its augmentations draw from RNGs that the model has used in between, and the
trials tell whether such snapshots are complete.
"""

from collections.abc import Callable, Iterator
from typing import Any

from flatload._signals import ordinary, suppress
from flatload.loader.checkpoint import checks, snapshots
from flatload.loader.checkpoint.checks import Checks, Comparison
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.checkpoint.trials import TrialLog
from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import FetchSpec
from flatload.objects import rngs
from flatload.objects.rng_log import GlobalRngLog
from flatload.objects.state import from_portable, is_same_state, is_stateful, state_of, to_portable
from flatload.objects.walk import instance_dict

_SECONDS_BETWEEN_TRIALS = 0.2
_EVENT = "The loader is resuming."


class InlineProgress:
    """Fetches batches in this process, and keeps what a checked restore needs."""

    def __init__(self, spec: FetchSpec, fetcher: BatchFetcher, history: LoaderHistory) -> None:
        self.position = 0
        self.fetcher = fetcher
        self._spec, self._history = spec, history
        self._tracker = history.tracker("dataset", spec.dataset, lambda: snapshots.track(spec))
        self._snapshots = Snapshotter(spec, self.fetcher, self._tracker, in_worker=False)
        self._origin: dict[str, Any] | None = None
        self._index: Any = None
        self._checks: Checks = {}
        self._rng_log = GlobalRngLog()
        self._trials = TrialLog(_SECONDS_BETWEEN_TRIALS)
        """For each: the batch's position, the snapshot before it, its indices and its digest."""
        self._undo: Callable[[], None] = lambda: None
        """Takes back what an attempt to resume has done to the dataset."""

    def _take(self, **options: bool) -> Any:
        return to_portable({**self._snapshots.take(**options), "globals": rngs.get_global_states()})

    def begin(self) -> None:
        if self._spec.iterable:
            try:
                self._origin = self._take(begun=False)
            except ordinary(Exception):  # It may have no state before its first pass.
                self._origin = self._take(begun=False, with_state=False)
        self._snapshots.begin_pass()

    def fetch(self, index: Any) -> Any:
        position = self.position = self.position + 1
        before = self._trials.state_before(position, self._before_trial)
        if before is None and not self._spec.iterable:
            return self.fetcher.fetch(index)
        try:
            outcome = (
                self._rng_log.record(position, self.fetcher.fetch, index)
                if self._spec.iterable
                else self.fetcher.fetch(index)
            )
        except Exception as error:
            self._note(index, before, error)
            raise
        self._note(index, before, outcome)
        return outcome

    def _epochs(self) -> dict[str, int]:
        attributes = instance_dict(self._spec.dataset).items()
        return {name: value for name, value in attributes if "epoch" in name and type(value) is int}

    def _before_trial(self) -> Any:
        if not self._snapshots.resumable or self.fetcher.ended:
            return None
        return {**self._take(), "epochs": self._epochs()}

    def _note(self, index: Any, before: Any, outcome: Any) -> None:
        digest = checks.digest_outcome(outcome)
        if before is not None:
            with suppress(Exception):  # The indices may be a generator.
                self._trials.add(self.position, before, to_portable(index), digest)
        if self._spec.iterable:
            self._index, self._checks[self.position] = index, digest
            if not self.position % 256:
                self._checks = self._trials.thinned(self._checks, self.position)

    def save(self, position: int) -> dict[str, Any]:
        """Return the state as of a position. It is one behind if Ctrl-C came while a batch was being fetched."""
        is_current = position == self.position
        has_snapshot = self._snapshots.resumable or self.fetcher.ended
        has_begun = position > 0 or not self._spec.iterable
        usable = has_snapshot and has_begun and (is_current or not self._spec.iterable)
        snapshot = to_portable(self._snapshots.take()) if usable else None
        return {
            "position": position,
            "snapshot": snapshot,
            "count": 0 if snapshot else position,
            "indices": [to_portable(self._index)] if position and self._spec.iterable else [],
            "origin": self._origin and (0, self._origin),
            **self._trials.save(self._checks, position),
            "rngs": self._rng_log.save(),
            "interrupted": not is_current,
            "resumable": has_snapshot,
        }

    def _load(self, saved: dict[str, Any]) -> None:
        self.position, self._trials.kept = saved["position"], list(saved.get("trials", ()))
        self._origin, self._index = saved["origin"] and saved["origin"][1], next(iter(saved["indices"]), None)
        self._checks, self._rng_log = dict(saved["checks"]), GlobalRngLog(saved.get("rngs"))
        self._undo = self._tracker.rewind()

    def resume(self, saved: dict[str, Any]) -> None:
        """Continue a saved epoch. The global RNGs belong to the caller, and are left unchanged."""
        self._load(saved)
        snapshot = from_portable(saved["snapshot"])
        with rngs.globals_preserved():
            if self._spec.iterable and self._origin is not None:
                comparison = self._resume_stream(snapshot)
            else:
                comparison = self._run_trials()
                self._snapshots.restore(snapshot)
        self._undo = lambda: None
        checks.conclude(comparison, self._history, event=_EVENT, iterable=self._spec.iterable)
        if saved.get("interrupted") and snapshot and (snapshot["owned"] or snapshot["dataset"] is not None):
            self._history.warn_once(
                "inexact",
                f"{_EVENT} The state was saved while a batch was being read, which had advanced the dataset's own RNGs "
                f"or state. No sample is lost or repeated, but random augmentations differ from an unbroken run's.",
            )

    def _fetch_again(self, index: Any) -> Any:
        try:
            return self.fetcher.fetch(from_portable(index))
        except ordinary(Exception) as error:
            return error

    def _run_trials(self) -> Comparison:
        def outcomes() -> Iterator[tuple[int, Any]]:
            # The latest goes first, or the earlier ones could set a hidden counter right for it.
            for position, snapshot, index, _ in reversed(self._trials.kept):
                self._snapshots.restore(from_portable(snapshot))
                yield position, self._fetch_again(index)

        return checks.compare({trial[0]: trial[3] for trial in self._trials.kept}, outcomes())

    def _resume_stream(self, latest: dict[str, Any] | None) -> Comparison:
        start = self._trials.kept[0][:2] if self._trials.kept else None
        first = self._read_forward(*start) if start else None
        if first is not None and first.exact and not (latest and self._was_changed(latest)):
            return first
        is_usable = first is not None and first.same_samples
        if first is None or not first.exact:
            second = self._read_forward(1, self._origin, give_up="if inexact" if is_usable else "if hopeless")
            if first is None or (second.same_samples if not is_usable else second.exact):
                if first is not None:
                    checks.warn_of_rereading(self._history, _EVENT)
                return second
        # The training loop may have changed the dataset between two batches, which only the latest snapshot has.
        if latest is not None and (tried := self._run_trials()).exact:
            self._snapshots.restore(latest)
            return tried
        assert start is not None
        return self._read_forward(*start) if is_usable else second

    def _was_changed(self, latest: dict[str, Any]) -> bool:
        """Whether the saved state differs from the dataset's in a part that reading forward has left as it was."""
        states = from_portable(self._trials.kept[0][1]["dataset"]), state_of(self._spec.dataset), latest["dataset"]
        earlier, now, saved = (state if isinstance(state, dict) else {} for state in states)
        same = (key for key, part in now.items() if is_same_state(part, earlier.get(key)))
        return any(not is_same_state(now[key], saved.get(key)) for key in same)

    def _read_forward(self, first: int, snapshot: Any, give_up: str = "never") -> Comparison:
        """Restore the snapshot that was taken before the batch at position `first`, and read up to the saved one."""

        def outcomes() -> Iterator[tuple[int, Any]]:
            prepare = self._rng_log.replayer(self.position)
            for position in range(first, self.position + 1):
                prepare(position)
                yield position, self._fetch_again(self._index)

        self._undo()
        if snapshot is not self._origin and self._origin is not None:
            self._tracker.restore(self._origin.get("attributes"))
        self._snapshots.restore(from_portable(snapshot))
        wanted = {position: digest for position, digest in self._checks.items() if position >= self._rng_log.exact_from}
        comparison = checks.compare(wanted, outcomes(), give_up=give_up)
        if not wanted:
            comparison.require_no_error(has_ended=self.fetcher.ended)
        return comparison

    def resume_after(self, saved: dict[str, Any]) -> None:
        """Restore what outlasts a finished epoch, before `begin`."""
        snapshot = from_portable(saved["snapshot"] or (saved["origin"] and saved["origin"][1]))
        if not snapshot:
            return
        attributes = snapshot.get("attributes")
        with rngs.globals_preserved(), self._tracker.keeping_settings(attributes):
            self._load(saved)
            if not self._spec.iterable:
                # The caller may have told the dataset of the new epoch, and so changed its samples.
                self._trials.kept = [trial for trial in self._trials.kept if trial[1]["epochs"] == self._epochs()]
                comparison = self._run_trials()
                self._snapshots.restore(snapshot)
            # Reading the end of the pass again is the surest way to leave the dataset as a for loop did.
            elif self._trials.kept and (comparison := self._read_forward(*self._trials.kept[0][:2])).exact:
                self._tracker.restore(attributes)
            else:
                self._undo()
                self._snapshots.restore({**snapshot, "ended": True})
                comparison = Comparison(unsaved=snapshots.unsaved_by(snapshot))
        checks.conclude(comparison, self._history, event=_EVENT, iterable=self._spec.iterable)
        self.position, self._trials.kept, self._checks, self._rng_log = 0, [], {}, GlobalRngLog()
        self._undo = lambda: None

    def close(self) -> None:
        if not is_stateful(self.fetcher.iterator):
            self.fetcher.iterator = None
