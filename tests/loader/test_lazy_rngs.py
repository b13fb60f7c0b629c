"""An RNG that a dataset creates on first use, and draws from so rarely that no check of a batch would miss it."""

import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from support.state_machine import through_a_file
from torch.utils import data

import flatload
from flatload import FlatloadWarning

GLOBAL = None


class Rare(data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.rng(index).random() if index % 50 == 9 else 0.0


class InAGlobal(Rare):
    def __init__(self):
        global GLOBAL
        GLOBAL = None

    def rng(self, index):
        global GLOBAL
        GLOBAL = GLOBAL or random.Random(5)
        return GLOBAL


class InARenewedGlobal(InAGlobal):
    def rng(self, index):
        global GLOBAL
        if index % 150 == 9:
            GLOBAL = random.Random(index)
        return GLOBAL


class InTheClass(Rare):
    def __init__(self):
        InTheClass.kept = None

    def rng(self, index):
        InTheClass.kept = InTheClass.kept or random.Random(5)
        return InTheClass.kept


class InAClosure(Rare):
    def __init__(self):
        kept = None

        def rng(index):
            nonlocal kept
            kept = kept or random.Random(5)
            return kept

        self.rng = rng


class UnderTwoNames(Rare):
    first = second = None

    def rng(self, index):
        if self.first is None:
            self.first = self.second = random.Random(5)
        return self.first if index % 100 == 9 else self.second


class InAHelper(Rare):
    helper = None

    def rng(self, index):
        self.helper = self.helper or types.SimpleNamespace(rng=random.Random(5))
        return self.helper.rng


class Shifted(random.Random):
    def random(self):
        return super().random() + 1


class OfASubclass(Rare):
    kept = None

    def rng(self, index):
        self.kept = self.kept or Shifted(5)
        return self.kept


class GuardsAnArray(Rare):
    kept = table = None

    def rng(self, index):
        if self.kept is None:
            self.kept, self.table = random.Random(), np.arange(100_000)
        self.kept.seed(int(self.table[index]))
        return self.kept


class InIdleClients(Rare):
    def __init__(self):
        self.clients = {}

    def __getitem__(self, index):
        if index // 50 not in self.clients:
            self.clients[index // 50] = types.SimpleNamespace(jitter=random.Random(), noise=torch.Generator())
        return index


def resume(kind, workers):
    """Returns whether it was exact, and what it warned of."""
    options = {"batch_size": None, "num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    expected, first = list(data.DataLoader(kind(), **options))[250:], flatload.DataLoader(kind(), **options)
    for _ in itertools.islice(batches := iter(first), 250):
        state = first.state_dict()
    del batches
    (second := flatload.DataLoader(kind(), **options)).load_state_dict(through_a_file(state))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FlatloadWarning)
        return list(second) == expected, " ".join(str(one.message) for one in caught)


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr("flatload.loader.checkpoint.snapshots.OVERHEAD", 100)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [InAGlobal, InARenewedGlobal, InTheClass, InAClosure, UnderTwoNames])
def test_it_is_put_back_where_it_was(kind, workers):
    is_exact, _ = resume(kind, workers)
    assert is_exact


@pytest.mark.parametrize("kind", [InAHelper, OfASubclass])
def test_a_worker_reads_again_for_one_that_only_the_dataset_can_make(kind):
    is_exact, warned = resume(kind, 1)
    assert is_exact and "read again" in warned


@pytest.mark.parametrize(("kind", "name"), [(InAHelper, "dataset.helper.rng"), (OfASubclass, "dataset.kept")])
def test_without_workers_such_a_one_is_named(kind, name):
    _, warned = resume(kind, 0)
    assert name in warned


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_guards_other_setting_up_is_left_for_the_dataset_to_create(workers):
    is_exact, _ = resume(GuardsAnArray, workers)
    assert is_exact


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_was_never_drawn_from_is_not_missed(workers):
    assert resume(InIdleClients, workers) == (True, "")
