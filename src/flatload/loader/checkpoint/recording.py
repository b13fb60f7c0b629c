"""The past of a sampler or dataset that steps in the training process, kept so that a restore can be checked.

Now and then a step is made a *trial*: a snapshot is taken just before it, so that it can be made again alone.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from flatload._signals import suppress
from flatload.loader.checkpoint.checks import Checks, thinned
from flatload.loader.checkpoint.restore import Way
from flatload.loader.checkpoint.snapshots import OVERHEAD
from flatload.objects.digests import Digest
from flatload.objects.rng_log import GlobalRngLog, SeededSteps

T = TypeVar("T")
_SAVED_TRIALS = 2


class Trackers:
    """The trackers of a loader's sampler and dataset, which have known them since the loader's first epoch."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Any, Any]] = {}

    def get(self, role: str, tracked: Any, make: Callable[[], T]) -> T:
        if role not in self._known or self._known[role][0] is not tracked:
            self._known[role] = tracked, make()
        tracker: T = self._known[role][1]
        return tracker


class Recording:
    def __init__(self, seconds_between_trials: float) -> None:
        self.position = 0
        """The number of steps that have been begun."""
        self.trials: list[tuple[Any, ...]] = []
        """For each: the step's position, the snapshot before it, and whatever else is needed to make it again."""
        self.rng_log: GlobalRngLog | SeededSteps = GlobalRngLog()
        self._checks: Checks = {}
        self._seconds_between, self._due = seconds_between_trials, 0.0

    def snapshot_if_due(self, take: Callable[[], Any]) -> Any:
        """Return the result of `take` if the step that has been begun is to be a trial, and otherwise None."""
        started, snapshot = time.monotonic(), None
        if (len(self.trials) <= _SAVED_TRIALS and self.position <= 2 + _SAVED_TRIALS) or started > self._due:
            with suppress(Exception):  # torch never asks for a state, so an error in that mustn't end a run.
                snapshot = take()
            now = time.monotonic()
            self._due = now + max(self._seconds_between, (now - started) / OVERHEAD)
        return snapshot

    def add_trial(self, snapshot: Any, *more: Any) -> None:
        # One more is kept than is saved, since a state may be asked for as of the step before the latest.
        self.trials = [*self.trials[-_SAVED_TRIALS:], (self.position, snapshot, *more)]

    def add_check(self, digest: Digest) -> None:
        self._checks[self.position] = digest
        if not self.position % 256:
            self._checks = self._thinned(self.position)

    def _thinned(self, position: int) -> Checks:
        return thinned(self._checks, position, [0, *(trial[0] - 1 for trial in self.trials)])

    def save(self, position: int) -> dict[str, Any]:
        """Return the checks, trials and RNG log of a saved state, as of a position."""
        return {
            "checks": [check for check in self._thinned(position).items() if check[0] <= position],
            "trials": [trial for trial in self.trials if trial[0] <= position][-_SAVED_TRIALS:],
            "rngs": self.rng_log.save(),
        }

    def load(self, position: int, saved: Any) -> None:
        """`saved` is a ScheduleState or a SlotState."""
        self.position, self._checks, self.trials = position, dict(saved.checks), list(saved.trials)
        self.rng_log = SeededSteps(saved.rngs["seed"]) if "seed" in (saved.rngs or ()) else GlobalRngLog(saved.rngs)

    def way(self, snapshot: Any, first: int, last: int, **options: Any) -> Way:
        """Return the way from a snapshot that was taken before the step `first`, to the end of the step `last`."""
        checks = {place: digest for place, digest in self._checks.items() if place >= self.rng_log.exact_from}
        return Way(snapshot, first - 1, last, checks, **options)
