"""Snapshots: the RNGs, states and changed attributes that another worker needs to continue with the same batches."""

import copy
import time
from collections.abc import Collection, Mapping
from typing import Any

from flatload.loader.fetch.fetcher import BatchFetcher
from flatload.loader.settings import FetchSpec
from flatload.objects import rngs
from flatload.objects.attributes import AttributeTracker
from flatload.objects.changes import Change, ChangeTracker, Place, name_of
from flatload.objects.fingerprints import MOST_BYTES
from flatload.objects.state import is_stateful, state_of

# A snapshot costs more than a tiny batch, so it is taken only this often. A restore fetches the later batches again.
_LEAST_SECONDS, _MOST_SECONDS = 0.2, 5.0
_USUAL_SHARE = 0.001
_BATCHES = 64
OVERHEAD = 0.01
"""The largest share of the time that may go to snapshots."""
# A list of shards fits in this. A cache or a leak doesn't, and a new worker is better off without it.
_LARGEST_ATTRIBUTE = 1 << 20

Homes = list[tuple[str, str, str]]
"""Each place where reading has put an RNG, and then the path under which its state is saved."""


def track(spec: FetchSpec) -> AttributeTracker:
    """Begin to track what passes do to a dataset's attributes. A map-style dataset has no passes."""
    return AttributeTracker({"dataset": spec.dataset} if spec.iterable else {}, most_bytes=_LARGEST_ATTRIBUTE)


def unsaved_by(snapshot: dict[str, Any]) -> list[str]:
    """Return the attributes that a snapshot between two passes lacks. A dataset's own state is taken to have them."""
    return [] if snapshot["dataset"] is not None else snapshot.get("attributes", {}).get("unsaved", [])


def changes_in(snapshot: dict[str, Any]) -> dict[Place, Change]:
    return {(path, name): Change(*change) for path, name, *change in snapshot.get("changes") or ()}


def left_behind(snapshot: dict[str, Any]) -> list[str]:
    """Return the names of the attributes that have changed, and can't travel."""
    return [name_of(place) for place, change in changes_in(snapshot).items() if change.pickled is None]


class Snapshotter:
    """Takes and restores snapshots, in the process that fetches. Without a tracker for `changes`, none is saved."""

    def __init__(
        self,
        spec: FetchSpec,
        fetcher: BatchFetcher,
        tracker: AttributeTracker,
        changes: ChangeTracker | None,
        *,
        in_worker: bool,
    ) -> None:
        self.batches = 0
        """The number of batches since the last snapshot."""
        self.changes, self.is_stream, self.is_batched = changes, spec.iterable, spec.batched
        self._spec, self._fetcher, self._tracker, self._in_worker = spec, fetcher, tracker, in_worker
        self._owned: rngs.OwnedRngs | None = None
        self._lost: list[str] = []
        self._look_again = 0.0
        self._busy = 0.0
        self._last_cost, self._least_interval, self._interval = 0.0, 0.0, _LEAST_SECONDS
        self._before_pass: dict[Place, Change] = {}

    @property
    def resumable(self) -> bool:
        """Whether a snapshot can be taken in the middle of an epoch."""
        return not self._spec.iterable or is_stateful(self._spec.dataset) or is_stateful(self._fetcher.iterator)

    @property
    def is_too_early(self) -> bool:
        """After a stream's first batch, what beginning has changed can't yet be told from what reading changes."""
        return self._fetcher.batches_of_pass == 1 and bool(self.changes and self.changes.changed())

    def due(self, seconds: float) -> bool:
        """Count a batch that took `seconds`, and return whether a snapshot is due."""
        self._busy += seconds
        self.batches += 1
        # A stream may be slow to read again, so its state is saved as often as can be afforded.
        is_urgent = self.batches >= _BATCHES or self._spec.iterable
        return self._busy >= (self._least_interval if is_urgent else self._interval) and self.resumable

    def find_rngs(self, *, afresh: bool) -> rngs.OwnedRngs:
        """Find the dataset's RNGs. It may create one on first use, so search again as often as is affordable."""
        started = time.monotonic()
        if self._owned is None or afresh or started > self._look_again:
            is_first = self._owned is None
            self._owned = rngs.OwnedRngs({"loader": self._spec}, in_worker=self._in_worker)
            if self.changes:
                self.changes.follow(self._owned.nodes)
            # The first search comes before any sample has been read.
            self._look_again = 0 if is_first else started + (time.monotonic() - started) / _USUAL_SHARE
        return self._owned

    def take(
        self, *, begun: bool = True, search: bool = False, with_state: bool = True, most_bytes: int = MOST_BYTES
    ) -> dict[str, Any]:
        """Take a snapshot. `begun` is False before an epoch's `iter(dataset)`, and `search` looks for new RNGs."""
        dataset, iterator = self._spec.dataset, self._fetcher.iterator
        # The attributes come first, since asking for a state may itself begin a pass.
        is_between_passes = self._spec.iterable and (not begun or self._fetcher.ended)
        attributes = {"attributes": self._tracker.save()} if is_between_passes else {}
        earlier, owned, started = self._owned, self.find_rngs(afresh=search), time.thread_time()
        changes = self._save_changes(most_bytes, is_between_passes=is_between_passes)
        if self.changes and self.changes.take_news() and owned is earlier:  # The dataset may have created an RNG.
            owned = self.find_rngs(afresh=True)
            changes = self._save_changes(most_bytes, is_between_passes=is_between_passes)
        snapshot = {
            **attributes,
            "changes": changes,
            "globals": rngs.get_global_states() if self._in_worker else None,
            "owned": owned.get(),
            "new rngs": _homes_of_rngs(self.changes, owned) if self.changes else [],
            "begun": begun,
            "ended": begun and self._fetcher.ended,
            "dataset": state_of(dataset) if with_state else None,
            "iterator": state_of(iterator) if with_state and begun and iterator is not dataset else None,
        }
        self._plan_next((time.thread_time() - started) * begun)
        return snapshot

    def _plan_next(self, cost: float) -> None:
        # One may be slow by chance, as the first is for its page faults.
        usual, self._last_cost = min(cost, self._last_cost), cost
        self._least_interval = usual / OVERHEAD
        self._interval = max(min(usual / _USUAL_SHARE, _MOST_SECONDS), _LEAST_SECONDS, self._least_interval)
        self._busy, self.batches = 0.0, 0

    def _save_changes(self, most_bytes: int, *, is_between_passes: bool) -> list[tuple[Any, ...]] | None:
        if self.changes is None:
            return None
        changed, earlier = self.changes.changed(), {}
        if is_between_passes:  # The stream's own attributes are saved apart, if they can be.
            parts, saved = set(map(id, self._tracker.parts.values())), self.changes.save(changed, most_bytes)
            apart = (place for place in saved if id(self.changes.holder_at(place)) in parts and saved[place].pickled)
            changed, earlier = {}, {place: saved[place] for place in saved.keys() - set(apart)}
        elif self._spec.iterable:
            # A restored stream begins its pass again. So what only beginning has changed is saved as it was before.
            first, earlier = self._fetcher.after_first_batch, self._before_pass
            first = changed if first is None else first
            changed = {place: now for place, now in changed.items() if place not in first or first[place] != now}
        return [(*place, *change) for place, change in (earlier | self.changes.save(changed, most_bytes)).items()]

    def own_states(self) -> tuple[Any, Any, bool]:
        """Return the dataset's state unless it is its own iterator, the iterator's, and whether that has ended."""
        dataset, iterator = self._spec.dataset, self._fetcher.iterator
        return None if dataset is iterator else state_of(dataset), state_of(iterator), self._fetcher.ended

    def begin_pass(self) -> None:
        self._tracker.forget_loads()
        self._note_pass()
        self._fetcher.begin()

    def reopen(self, snapshot: dict[str, Any]) -> None:
        """Load only the dataset's own states, so that a stream goes on from a snapshot's place or begins a pass."""
        self._tracker.forget_loads()
        self._tracker.load(self._spec.dataset, copy.deepcopy(snapshot["dataset"]))
        self._fetcher.begin()
        if not snapshot["ended"]:
            self._tracker.load(self._fetcher.iterator, copy.deepcopy(snapshot["iterator"]))

    def _note_pass(self) -> None:
        if self.changes and not self.changes.has_begun:
            self.find_rngs(afresh=False)
        if self.changes and self._spec.iterable:
            self._before_pass = self.changes.save(self.changes.changed())
            self._fetcher.describe_first_batch = self.changes.changed

    def restore(self, snapshot: dict[str, Any] | None, keep: Collection[Place] | None = None) -> None:
        """Continue a snapshot's epoch, or begin a new one if it is None. Call it after `worker_init_fn`.

        Args:
            keep: The places to leave as they are, if an experiment has shown that.
        """
        self._lost = []
        if snapshot is None:
            self.begin_pass()
            return
        if self.changes and snapshot.get("changes") is not None:
            self.find_rngs(afresh=False)
            changes = changes_in(snapshot)
            # A flag or an index would be a lie without the file or the buffer that it stands for.
            if keep is None and any(change.pickled is None for change in changes.values()):
                keep = [place for place, change in changes.items() if not change.is_number]
            self.changes.put(changes, keep or ())
        if "attributes" in snapshot or not snapshot["begun"]:
            self._tracker.restore(snapshot.get("attributes"), self._spec.dataset, snapshot["dataset"])
            self._note_pass()
        else:
            self._note_pass()
            self._tracker.load(self._spec.dataset, snapshot["dataset"])
        if snapshot["ended"]:
            self._fetcher.ended = True
        elif snapshot["begun"]:
            self._fetcher.begin()
            self._tracker.load(self._fetcher.iterator, snapshot["iterator"])
        if snapshot["globals"] is not None:
            rngs.set_global_states(snapshot["globals"])
        self._restore_rngs(snapshot)
        self._look_again = 0
        if not snapshot["begun"]:
            self._fetcher.begin()

    def _restore_rngs(self, snapshot: dict[str, Any]) -> None:
        owned, states, may_create = self.find_rngs(afresh=True), snapshot["owned"], True
        if self.changes:
            unsaved = [place for place, change in changes_in(snapshot).items() if change.pickled is None]
            may_create = _may_create_rngs(self.changes, owned, states, unsaved)
            if may_create and _create_rngs(self.changes, owned, states, snapshot.get("new rngs", [])):
                owned = self.find_rngs(afresh=True)
        # A stream opens its files as a pass begins, so those are always lacking here.
        owned.set(states, create=may_create or self.is_stream)
        # A library's stream may create its RNGs anew in each pass, and set them from its own state.
        if not self.is_stream or left_behind(snapshot):
            self._lost = _lost_rngs(owned, states)

    def lost_rngs(self) -> list[str]:
        """Name the RNGs that the latest restore couldn't put back."""
        # All of a stream's batches are checked, so one that they have since created is right.
        present = self.find_rngs(afresh=True).by_path() if self._lost and self.is_stream else {}
        return [path.removeprefix("loader.") for path in self._lost if path not in present]


def _homes_of_rngs(tracker: ChangeTracker, owned: rngs.OwnedRngs) -> Homes:
    paths = {id(rng): path for path, rng in owned.by_path().items() if rngs.can_make(rng)}
    return [(*place, paths[rng]) for place, rng in tracker.new_rngs.items() if rng in paths]


def _may_create_rngs(
    tracker: ChangeTracker, owned: rngs.OwnedRngs, states: Mapping[str, Any], unsaved: Collection[Place]
) -> bool:
    """`if self.rng is None` may guard the opening of a file too. So none is created while such a thing is lacking."""
    if not unsaved or not (missing := states.keys() - owned.by_path().keys()):
        return True
    holders, filled = {id(owned.holder_at(states[path][2])) for path in missing} - {id(None)}, tracker.changed()
    return all(place in filled or id(tracker.value_at(place)) in holders for place in unsaved)


def _create_rngs(tracker: ChangeTracker, owned: rngs.OwnedRngs, states: Mapping[str, Any], saved: Homes) -> bool:
    """Put an RNG in each of these homes that has none. Return whether any had none."""
    present = owned.by_path()
    empty = {(holder, name): path for holder, name, path in saved if not rngs.is_rng(tracker.value_at((holder, name)))}
    for place, path in empty.items():
        tracker.assign(place, present.setdefault(path, rngs.make(*states[path][:2])))
    return bool(empty)


def _lost_rngs(owned: rngs.OwnedRngs, states: Mapping[str, Any]) -> list[str]:
    """Return the paths of those that are missing, and had been drawn from. A new one is as good as any other."""
    present = owned.by_path()
    return [path for path, saved in states.items() if path not in present and not rngs.is_unused(*saved[:2])]
