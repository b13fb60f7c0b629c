"""Tables of choices. Each entry says which traits a program must have, or lack, for it to make sense there."""

from collections.abc import Callable
from typing import NamedTuple


class Entry(NamedTuple):
    make: Callable
    weight: float
    needs: frozenset
    avoids: frozenset
    gives: frozenset


class Table(dict):
    def __call__(self, weight=1, *, needs="", avoids="", gives=""):
        """A decorator that enters a function or class under its name."""
        return lambda make: self.add(make.__name__, make, weight, needs=needs, avoids=avoids, gives=gives)

    def add(self, name, make, weight=1, *, needs="", avoids="", gives=""):
        self[name] = Entry(make, weight, *(frozenset(traits.split()) for traits in (needs, avoids, gives)))
        return make

    def choose(self, rng, traits):
        """Return the name of an entry that fits, and add what it gives to the traits."""
        fit = {name: one.weight for name, one in self.items() if one.needs <= traits and not one.avoids & traits}
        [name] = rng.choices(list(fit), list(fit.values()))
        traits |= self[name].gives
        return name
