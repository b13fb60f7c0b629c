"""Bringing a new worker to an old one's position. No snapshot is sure to be complete, so each restore is checked."""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator
from typing import Any

from flatload._signals import ordinary
from flatload.loader.checkpoint.checks import Comparison, compare, has_batches
from flatload.loader.checkpoint.progress import Replay
from flatload.loader.checkpoint.snapshots import Snapshotter, unsaved_by
from flatload.loader.fetch.fetcher import ENDED
from flatload.loader.tasks import ReadPlan

Attempts = Generator[Replay, Comparison, tuple[Comparison, bool]]


def attempts(recent: Replay | None, origin: Replay | None, *, iterable: bool) -> Attempts:
    """Yield the ways to try, each in a new worker, and receive how each compared. The last worker is kept.

    Returns:
        The last comparison, and whether the epoch had to be read again because the recent snapshot had failed.
    """
    first = (yield recent) if recent else None
    if first is not None and (first.exact or origin is None):
        return first, False
    assert origin is not None
    # Indices fix a map-style dataset's samples. If those are right, only an exact result is worth a long replay.
    is_usable = first is not None and (first.same_samples or not iterable)
    give_up = "if inexact" if is_usable else "if hopeless" if iterable else "never"
    second = yield dataclasses.replace(origin, give_up=give_up)
    if second.exact or not is_usable:
        return second, first is not None and second.same_samples and has_batches(origin.checks)
    assert recent is not None
    return (yield recent), False


def replay(
    way: Replay, snapshots: Snapshotter, fetch: Callable[[Any, ReadPlan | None], Any], *, iterable: bool
) -> Comparison:
    """In a new worker: restore and read forward. `fetch` returns a batch, ENDED, or the exception that was raised."""
    snapshot = pickle.loads(way.snapshot) if way.snapshot else None
    last: Any = None

    def outcomes() -> Iterator[tuple[int, Any]]:
        nonlocal last
        indices = itertools.cycle(way.indices) if iterable else iter(way.indices)
        for position in range(way.start + 1, way.position + 1):
            if position in way.restarts:
                snapshots.begin_pass()
            else:
                last = None  # Free a batch before making the next.
                plan = ReadPlan(fatal=dict.fromkeys(way.fatal[position], "")) if position in way.fatal else None
                yield position, (last := fetch(next(indices), plan))

    try:
        snapshots.restore(snapshot)
        comparison = compare(way.checks, outcomes(), give_up=way.give_up)
    except ordinary(Exception) as error:  # It came from load_state_dict() or iter().
        (comparison := Comparison()).fail(error)
        return comparison
    if iterable and not way.checks:
        comparison.require_no_error(has_ended=last is ENDED or isinstance(last, Exception))
    if snapshot and way.start and not has_batches(way.checks):
        comparison.unsaved = unsaved_by(snapshot)
    return comparison
