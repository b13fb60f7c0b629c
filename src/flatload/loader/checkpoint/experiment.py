"""Finding out which of a dataset's changes its values depend on, by reading a batch more than once.

If all that reading changes can travel in a snapshot, all of it does. Otherwise what only the first reading of a batch
changes, in an object that holds a cache or an open file, is taken for their flags, and is left to be filled again.
Either way, with all that travels put back, the batch must come out as it did at first, and use the RNGs as much.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from flatload.loader.checkpoint import checks, snapshots
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.objects import rngs
from flatload.objects.changes import Place
from flatload.objects.state import to_portable

_MOST_SUMMED_BYTES = 256 << 20


class Finding(NamedTuple):
    keep: set[Place] | None
    """The places that a restore is to leave as they now are. None if no experiment could be made."""
    forgets: bool = False
    """Whether values depend on something that doesn't travel."""


def run(snapshotter: Snapshotter, snapshot: Any, indices: Sequence[Any], fetch: Callable[[Any], Any]) -> Finding:
    """Call it before restoring a snapshot. `fetch` returns the batch for some `indices`, or what that raised."""
    tracker = snapshotter.changes
    if tracker is None or not snapshot or snapshot.get("changes") is None or not indices:
        return Finding(None)
    saved = snapshots.changes_in(snapshot)
    # Another sample comes first, so that what a dataset does once, such as creating an RNG, is out of the way.
    if snapshotter.is_stream:
        if all(change.is_number for change in saved.values()):  # Opening a stream may be slow, so it takes a reason.
            return Finding(None)
        warm_up, tested = indices[:1], [indices[0]] * 2
    else:
        is_divisible = len(indices) == 1 and snapshotter.is_batched and isinstance(indices[0], list | np.ndarray)
        warm_up, tested = [indices[0][-1:] if is_divisible else indices[-1]], [indices[0]]

    def read(batches: Sequence[Any]) -> list[Any]:
        snapshotter.reopen(snapshot)
        return [checks.digest_outcome(tracker.watch(fetch, index)) for index in batches]

    snapshotter.find_rngs(afresh=False)
    at_first, files, arrays = tracker.changed(), psutil.Process().num_fds(), tracker.large_arrays(_MOST_SUMMED_BYTES)
    read(warm_up)
    owned = snapshotter.find_rngs(afresh=True)
    start, states = tracker.save(tracker.changed()), pickle.dumps((rngs.get_global_states(), owned.get()))

    def read_from_same_rngs() -> tuple[Any, Any]:
        global_states, own_states = pickle.loads(states)
        rngs.set_global_states(global_states)
        owned.set(own_states)
        return read(tested), to_portable((rngs.get_global_states(), owned.get()))

    first, once = read_from_same_rngs(), tracker.changed()
    second, twice = read_from_same_rngs(), tracker.changed()
    keep = {place for place, change in (*saved.items(), *tracker.save(twice).items()) if change.pickled is None}
    caches = {_owner(place) for place in keep if once.get(place) == twice.get(place)}  # A leak grows at each reading.
    is_unplaced = not caches and files != psutil.Process().num_fds()
    is_unplaced |= arrays != tracker.large_arrays(_MOST_SUMMED_BYTES)
    filled = (place for place, now in once.items() if now == twice.get(place) and now != at_first.get(place))
    keep |= {place for place in filled if is_unplaced or any(cache.startswith(_owner(place)) for cache in caches)}
    if first != second:
        tracker.put(start, keep)
        second = read_from_same_rngs()
    return Finding(keep, first != second)


def _owner(place: Place) -> str:
    """Return the start of the paths of all that a place's object holds. For a variable, that is its scope."""
    return f"{place[0] if place[1] else place[0].rpartition('.')[0]}."
