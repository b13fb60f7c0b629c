"""What the training process knows of a worker's past: enough for another worker to get to the same position.

A position counts the tasks that a worker slot has answered. The record runs ahead of the consumer by the prefetched
batches, so a replacement asks for the latest position, and a saved state for that of the last delivered batch.
"""

import functools
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flatload.loader.checkpoint.checks import FIRST_CHECKS, Checks, checks_wanted, thinned
from flatload.loader.checkpoint.restore import Way
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.sampling import plain_indices
from flatload.loader.tasks import samples_in
from flatload.objects.digests import Digest
from flatload.objects.state import from_portable, to_portable

_TASKS_BETWEEN_PRUNINGS = 64
_LARGE_SNAPSHOT = 32 << 10
_MOST_FATAL = 1000


@dataclass(frozen=True, kw_only=True)
class WorkerWay(Way):
    """Its snapshot is pickled, or None to begin as a new worker does."""

    indices: Iterable[Any]
    """Those of each batch in turn. An iterable dataset's are all alike, so there is only one."""
    restarts: frozenset[int]
    """The positions at which an iterable dataset begins another pass."""
    fatal: dict[int, list[int]]
    """For each batch that was made without samples that ended their workers: those samples' positions."""
    experiments: bool = True
    """Whether to read a batch a few more times first. That spoils it, for a dataset that changes its own records."""


@dataclass(frozen=True)
class _Snapshot:
    position: int
    data: bytes | None
    is_origin: bool
    """It was taken as the worker started, or between two passes of an iterable dataset."""

    @functools.cached_property
    def portable(self) -> Any:  # Frameworks save after every batch.
        return self.data and to_portable(pickle.loads(self.data))


class WorkerProgress:
    """One worker slot's snapshots, and the indices and digests of its batches since."""

    def __init__(self, *, iterable: bool) -> None:
        self.position = 0
        self.resumable = not iterable
        """Whether the worker can take snapshots in the middle of an epoch."""
        self._iterable = iterable
        self._snapshots = [_Snapshot(0, None, is_origin=True)]
        self._indices: dict[int, Any] = {}
        self._portable_indices: dict[int, Any] = {}
        self._restarts: frozenset[int] = frozenset()
        self._checks: Checks = {}
        self._fatal: dict[int, list[int]] = {}
        self._wanted = 1
        self.took_from_queue = False

    def begin(self, origin: bytes) -> None:
        """Record the snapshot that a new worker took before its first task."""
        if self._snapshots[0].data is None:
            self._snapshots[0] = _Snapshot(0, origin, is_origin=True)

    def advance(
        self, index: Any, digest: Digest | None, snapshot: bytes | None, is_origin: bool, saved_at: int
    ) -> None:
        """Record a batch. `saved_at` is the earliest position that may yet be asked for."""
        position = self.position = self.position + 1
        self._indices[0 if self._iterable else position] = index
        if digest is not None:
            self._checks[position] = digest
        if snapshot is not None:
            self._snapshots.append(_Snapshot(position, snapshot, is_origin))
            self._wanted = FIRST_CHECKS if self._iterable else checks_wanted(samples_in(index))
        are_many = len(self._snapshots) > 2 * FIRST_CHECKS + self.position - saved_at
        if are_many or len(snapshot or b"") > _LARGE_SNAPSHOT or not position % _TASKS_BETWEEN_PRUNINGS:
            self._prune(saved_at)

    def note_fatal(self, samples: Iterable[int]) -> None:
        """Record the samples that the latest batch was made without."""
        self._fatal = dict([*self._fatal.items(), (self.position, list(samples))][-_MOST_FATAL:])

    def restart(self, origin: bytes | None) -> None:
        """Record that an iterable dataset has begun another pass."""
        self.position += 1
        self._restarts |= {self.position}
        if origin is not None:
            self._snapshots.append(_Snapshot(self.position, origin, is_origin=True))

    def is_unread(self) -> bool:
        """Whether no task of the current pass has been answered."""
        return not self.position or self.position in self._restarts

    def _starts(self, position: int, wanted: int) -> tuple[_Snapshot | None, _Snapshot | None]:
        """Return the latest snapshot that enough checks follow, or else any check, and the latest origin."""
        earlier = [snapshot for snapshot in self._snapshots if snapshot.position <= position]
        origin = next((snapshot for snapshot in reversed(earlier) if snapshot.is_origin), None)
        others = [snapshot for snapshot in earlier if not snapshot.is_origin]
        checked = [place for place in self._checks if place <= position][-wanted:]
        recent = next((one for one in reversed(others) if len(checked) == wanted and one.position < checked[0]), None)
        return recent or (others[0] if others and not origin else None), origin

    def _prune(self, position: int) -> None:
        recent, origin = self._starts(position, self._wanted)
        oldest = recent.position if recent else origin.position if origin else 0
        kept = [one for one in self._snapshots if one.position >= oldest or one is origin]
        self._checks = thinned(self._checks, position, (one.position for one in kept))
        self._snapshots = kept
        self._restarts = frozenset(place for place in self._restarts if place > kept[0].position)
        if not self._iterable:
            self._indices = {place: index for place, index in self._indices.items() if place > oldest}
            self._portable_indices = {place: index for place, index in self._portable_indices.items() if place > oldest}

    def ways(
        self, first_indices: Callable[[], Iterable[Any] | None], *, briefly: bool = False
    ) -> tuple[WorkerWay | None, WorkerWay | None]:
        """Return the ways to the latest position: from a recent snapshot, and from the origin. One at least exists.

        Args:
            first_indices: Gives a map-style worker's indices since it started, if they are known.
            briefly: Whether one check is enough for the recent snapshot.
        """
        recent, origin = self._starts(self.position, 1 if briefly else self._wanted)
        return self._way(recent, first_indices), self._way(origin, first_indices)

    def _way(self, start: _Snapshot | None, first_indices: Callable[[], Iterable[Any] | None]) -> WorkerWay | None:
        if start is None:
            return None
        places = range(start.position + 1, self.position + 1)
        indices: Iterable[Any] | None = list(self._indices.values())
        if not self._iterable:
            indices = (
                list(map(self._indices.get, places)) if not places or places[0] in self._indices else first_indices()
            )
        if indices is None:
            return None
        checks = {place: digest for place, digest in self._checks.items() if place in places}
        more: dict[str, Any] = {"indices": indices, "restarts": self._restarts, "fatal": self._fatal}
        return WorkerWay(start.data, start.position, self.position, checks, **more)

    def save(self, position: int) -> SlotState:
        """Return what another process needs to get to a position."""
        recent, origin = self._starts(position, self._wanted)
        start = (recent or origin).position  # type: ignore[union-attr]
        places = list(self._indices) if self._iterable else range(start + 1, position + 1)
        for place in places:
            if place not in self._portable_indices:
                self._portable_indices[place] = plain_indices.encode(self._indices[place])
        starts = [snapshot.position for snapshot in (recent, origin) if snapshot]
        checks: list[Any] = [check for check in list(self._checks.items()) if check[0] <= position]
        return SlotState(
            recent.portable if recent else None,
            count=position - start,
            resumable=self.resumable,
            position=position,
            origin=(origin.position, origin.portable) if origin else None,
            indices=[self._portable_indices[place] for place in places],
            checks=checks,
            restarts=sorted(place for place in self._restarts if min(starts) < place <= position),
            fatal={place: samples for place, samples in self._fatal.items() if place <= position},
            took_from_queue=self.took_from_queue,
        )

    def load(self, saved: SlotState) -> None:
        self.position, self.resumable, self.took_from_queue = saved.position, saved.resumable, saved.took_from_queue
        start = saved.position - saved.count
        found = [(*saved.origin, True)] if saved.origin else []
        found += [(start, saved.snapshot, False)] if saved.snapshot else []
        self._snapshots = [
            _Snapshot(position, pickle.dumps(from_portable(content)) if content else None, is_origin)
            for position, content, is_origin in sorted(found, key=lambda snapshot: snapshot[0])
        ]
        self._indices = dict(enumerate(map(plain_indices.decode, saved.indices), 0 if self._iterable else start + 1))
        self._restarts, self._fatal = frozenset(saved.restarts), dict(saved.fatal)
        self._checks = {place: tuple(digest) for place, digest in saved.checks}
