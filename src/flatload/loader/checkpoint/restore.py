"""Bringing a sampler, a dataset or a worker to a saved position. Snapshots may be incomplete, so that is checked."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol

from flatload.loader.checkpoint.checks import Checks, Comparison, has_batches


@dataclasses.dataclass(frozen=True)
class Way:
    """One way to a position: restore a snapshot that was taken after `start` steps, and step forward."""

    snapshot: Any
    start: int
    position: int
    checks: Checks
    give_up: Callable[[Comparison], bool] | None = None
    """Says when to stop early."""


class Replayable(Protocol):
    """Each takes its snapshots as it goes, and keeps digests of what its steps gave."""

    def restore(self, way: Any) -> None:
        """Go back to a way's snapshot."""

    def step(self, position: int) -> Any:
        """Make a step again, and return what it gave or raised."""


def replay(subject: Replayable, way: Way) -> Comparison:
    subject.restore(way)
    comparison = Comparison()
    for position in range(way.start + 1, way.position + 1):
        comparison.add(position, way.checks.get(position), subject.step(position))
        if way.give_up and way.give_up(comparison):
            break
    return comparison


class Restored(NamedTuple):
    comparison: Comparison
    was_reread: bool = False
    """The epoch had to be read again from its start, because the recent snapshot had failed."""
    trusts_latest: bool = False
    """The caller has yet to load its latest snapshot, which the trials have tested."""


Attempts = Generator[Any, Comparison, Restored]


def is_inexact(comparison: Comparison) -> bool:
    return not comparison.exact


def _is_hopeless(comparison: Comparison) -> bool:
    return comparison.hopeless


def restore(
    recent: Way | None,
    origin: Way | None,
    trials: Sequence[Way] = (),
    *,
    last_resort: Way | None = None,
    has_fixed_samples: bool = False,
    is_stale: Callable[[Way | None], bool] = lambda way: False,
) -> Attempts:
    """Yield the ways to try, and receive how each compared. The last is the one to go on from.

    It is a generator because a worker tries each way in a new process, while the others go on.

    Args:
        recent: From a snapshot that is a few steps old.
        origin: From the start of the pass.
        trials: Single steps. If all are exact, a snapshot of the latest position can be loaded as it is.
        last_resort: Takes the place of `recent` in the end, if that has found that it forgets something.
        has_fixed_samples: Whether indices fix the samples, as in a map-style dataset, so that only values can differ.
        is_stale: Whether an exact way has still missed the latest snapshot, as when the training loop has changed the
            subject between two steps.
    """
    best = last = recent
    found, was_reread = (yield recent) if recent else None, False
    if origin and not (found and found.exact):
        # If the samples are right already, only an exact result is worth a long replay.
        is_usable = found is not None and (found.same_samples or has_fixed_samples)
        give_up = is_inexact if is_usable else None if has_fixed_samples else _is_hopeless
        second = yield (last := dataclasses.replace(origin, give_up=origin.give_up or give_up))
        if second.exact or not is_usable:
            was_reread = found is not None and second.same_samples and has_batches(origin.checks)
            best, found = last, second
    if found is None or (trials and (is_stale(best) if found.exact else not was_reread)):
        tried = Comparison()
        # The latest goes first, or the earlier ones could set a hidden counter right for it.
        for last in reversed(trials):
            if not (tried := (yield last)).exact:
                break
        if found is None or tried.exact:
            return Restored(tried, trusts_latest=True)
    if last_resort and best is recent and found.forgets is not None:
        return Restored(dataclasses.replace((yield last_resort), forgets=found.forgets))
    return Restored(found if last is best else (yield best), was_reread)


def run(attempts: Attempts, attempt: Callable[[Way], Comparison]) -> Restored:
    """Make a restore's attempts in this process."""
    comparison: Any = None
    while True:
        try:
            way = attempts.send(comparison)
        except StopIteration as end:
            restored: Restored = end.value
            return restored
        comparison = attempt(way)
