"""Putting back the RNGs that a dataset creates on first use, where it hasn't yet done so."""

from collections.abc import Collection, Mapping
from typing import Any

from flatload.objects import rngs
from flatload.objects.changes import ChangeTracker, Place
from flatload.objects.rngs import OwnedRngs

Homes = list[tuple[str, str, str]]
"""Each place where reading has put an RNG, and then the path under which its state is saved."""


def homes(tracker: ChangeTracker, owned: OwnedRngs) -> Homes:
    paths = {id(rng): path for path, rng in owned.by_path().items() if rngs.can_make(rng)}
    return [(*place, paths[rng]) for place, rng in tracker.new_rngs.items() if rng in paths]


def may_create(tracker: ChangeTracker, owned: OwnedRngs, states: Mapping[str, Any], unsaved: Collection[Place]) -> bool:
    """`if self.rng is None` may guard the opening of a file too. So none is created while such a thing is lacking."""
    if not unsaved or not (missing := states.keys() - owned.by_path().keys()):
        return True
    holders, filled = {id(owned.holder_at(states[path][2])) for path in missing} - {id(None)}, tracker.changed()
    return all(place in filled or id(tracker.value_at(place)) in holders for place in unsaved)


def create(tracker: ChangeTracker, owned: OwnedRngs, states: Mapping[str, Any], saved: Homes) -> bool:
    """Put an RNG in each of these homes that has none. Return whether any had none."""
    present = owned.by_path()
    empty = {(holder, name): path for holder, name, path in saved if not rngs.is_rng(tracker.value_at((holder, name)))}
    for place, path in empty.items():
        tracker.assign(place, present.setdefault(path, rngs.make(*states[path][:2])))
    return bool(empty)


def lost(owned: OwnedRngs, states: Mapping[str, Any]) -> list[str]:
    """Return the paths of those that are missing, and had been drawn from. A new one is as good as any other."""
    present = owned.by_path()
    return [path for path, saved in states.items() if path not in present and not rngs.is_unused(*saved[:2])]
