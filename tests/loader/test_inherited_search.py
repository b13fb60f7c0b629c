"""A forked worker takes over the training process's search for RNGs. It must find what a search of its own would."""

import random
import types
from collections import deque

import numpy as np
import pytest
import torch

import flatload
from flatload.objects import rngs

pytest.importorskip("flatload.objects._peek")

SETTINGS = types.ModuleType("settings_of_this_test")
NAMED = None


class Part:
    __slots__ = ("__dict__", "slot")


class Holder:
    of_the_class = None

    def __init__(self):
        kept = None

        def keep(value):
            nonlocal kept
            kept = value

        self.keep, self.part, self.rng, self.steps = keep, Part(), random.Random(0), 0
        self.short, self.cache, self.objects = [None] * 3, {}, np.full((2, 2), None)
        self.parts, self.named = [Part() for _ in range(100)], {str(i): [Part()] for i in range(5000)}
        self.long, self.queue = [Part() for _ in range(5000)], deque(Part() for _ in range(5000))
        self.table = np.array([Part() for _ in range(200)]).reshape(100, 2).T

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return NAMED, SETTINGS.named


PLACES = {
    "attribute": lambda it, rng, patch: setattr(it, "new", rng),
    "replacement": lambda it, rng, patch: setattr(it, "rng", rng),
    "part's attribute": lambda it, rng, patch: setattr(it.part, "new", [rng]),
    "slot": lambda it, rng, patch: setattr(it.part, "slot", rng),
    "cell": lambda it, rng, patch: it.keep(rng),
    "short list": lambda it, rng, patch: it.short.__setitem__(1, rng),
    "empty dict": lambda it, rng, patch: it.cache.update(new=rng),
    "short array": lambda it, rng, patch: it.objects.__setitem__((1, 0), rng),
    "list": lambda it, rng, patch: it.parts.__setitem__(57, rng),
    "end of a long list": lambda it, rng, patch: setattr(it.long[-1], "new", rng),
    "start of a long dict": lambda it, rng, patch: setattr(it.named["0"][0], "slot", rng),
    "end of a long dict": lambda it, rng, patch: it.named.update({"4999": rng}),
    "start of a deque": lambda it, rng, patch: setattr(it.queue[0], "new", lambda: rng),
    "end of a deque": lambda it, rng, patch: it.queue.append(rng),
    "long array": lambda it, rng, patch: it.table.__setitem__((1, 77), rng),
    "class": lambda it, rng, patch: patch.setattr(Holder, "of_the_class", [rng]),
    "global": lambda it, rng, patch: patch.setitem(globals(), "NAMED", [rng]),
    "unnamed global": lambda it, rng, patch: patch.setitem(globals(), "UNNAMED", rng),
    "module's global": lambda it, rng, patch: patch.setattr(SETTINGS, "named", [rng], raising=False),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_rng_that_is_added_later_is_found(place, monkeypatch):
    roots, rng = {"dataset": Holder()}, torch.Generator()
    monkeypatch.setattr(rngs.InheritedSearch, "current", search := rngs.InheritedSearch(roots))
    roots["dataset"].steps += 1000
    assert rngs.OwnedRngs(roots, in_worker=True).nodes is search.result(roots).nodes
    PLACES[place](roots["dataset"], rng, monkeypatch)
    assert any(found is rng for found in rngs.OwnedRngs(roots, in_worker=True).by_path().values())


class Searching:
    def __init__(self):
        self.rows = [{"name": f"row {number}"} for number in range(20_000)]
        self.searches = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index]["name"], self.searches


def test_a_forked_worker_makes_no_search_of_its_own(monkeypatch):
    dataset, search = Searching(), rngs._search

    def counting(*arguments):
        dataset.searches += torch.utils.data.get_worker_info() is not None
        return search(*arguments)

    monkeypatch.setattr(rngs, "_search", counting)
    loader = flatload.DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    assert [searches for _, searches in loader] == [0] * 4 and loader.stats().shared
