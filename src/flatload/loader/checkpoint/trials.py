"""Trials: steps of a sampler or dataset before which its state was saved, so that a restore can make them again."""

import time
from collections.abc import Callable
from typing import Any

from flatload._signals import suppress
from flatload.loader.checkpoint.checks import Checks, thinned
from flatload.loader.checkpoint.snapshots import OVERHEAD

Trial = tuple[Any, ...]
"""The step's position and the state before it, and then whatever else is needed to make it again."""

_SAVED = 2


class TrialLog:
    """Says which steps are to be trials, and keeps the latest."""

    def __init__(self, seconds_between: float) -> None:
        self.kept: list[Trial] = []
        self._seconds_between = seconds_between
        self._due = 0.0

    def state_before(self, position: int, take: Callable[[], Any]) -> Any:
        """Return the result of `take` if this step is to be a trial, and otherwise None."""
        started, state = time.monotonic(), None
        if position <= 1 + _SAVED or started > self._due:
            with suppress(Exception):  # torch never asks for a state, so an error in that mustn't end a run.
                state = take()
            now = time.monotonic()
            self._due = now + max(self._seconds_between, (now - started) / OVERHEAD)
        return state

    def add(self, *trial: Any) -> None:
        # One more is kept than is saved, since a state may be asked for as of the step before the latest.
        self.kept = [*self.kept[-_SAVED:], trial]

    def thinned(self, checks: Checks, position: int) -> Checks:
        """Return the checks that are worth keeping for replays from the start, or from a trial."""
        return thinned(checks, position, [0, *(trial[0] - 1 for trial in self.kept)])

    def save(self, checks: Checks, position: int) -> dict[str, Any]:
        """Return the checks and the trials of a saved state, as of a position."""
        return {
            "checks": [check for check in self.thinned(checks, position).items() if check[0] <= position],
            "trials": [trial for trial in self.kept if trial[0] <= position][-_SAVED:],
        }
