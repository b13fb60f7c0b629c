import os
import pickle

import pytest
import torch
from support.datasets import Computed, OwnGenerators, image
from support.oracle import assert_same, epochs_of, seed_all
from support.processes import eventually, running
from torch.utils.data import DataLoader

import flatload


def engine_of(loader):
    return type(iter(loader)).__module__.split(".")[0]


class Subclass(DataLoader):
    def __iter__(self):
        self.inner = super().__iter__()
        return self.inner


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return iter(["its own"])


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_torchs_loaders_give_the_same_batches_on_our_engine(kind, options):
    def run():
        seed_all()
        loader = kind(OwnGenerators(9), 2, shuffle=True, **options)
        return epochs_of(loader), engine_of(loader)

    theirs, before = run()
    flatload.install()
    ours, after = run()
    assert_same(ours, theirs)
    assert (before, after) == ("torch", "flatload")


def test_a_subclass_keeps_an_iterator_of_its_own():
    flatload.install()
    assert list(OwnIterator(range(3))) == ["its own"]


def test_uninstall_hands_loaders_back_and_ends_their_workers():
    original = DataLoader.__iter__
    loader = DataLoader(Computed(1, lambda i: os.getpid()), None, num_workers=1, persistent_workers=True)
    flatload.install(), flatload.install(auto_share=False)
    workers = list(loader)
    flatload.uninstall()
    assert DataLoader.__iter__ is original and engine_of(loader) == "torch"
    assert eventually(lambda: not running(workers), 30)


def test_options_reach_every_loader_that_has_none_of_its_own():
    flatload.install(cast={0: torch.float16})
    loaders = DataLoader(Computed(1, image)), flatload.DataLoader(Computed(1, image))
    assert [next(iter(loader))[0].dtype for loader in loaders] == [torch.float16] * 2
    assert next(iter(flatload.DataLoader(Computed(1, image), cast={0: torch.uint8})))[0].dtype == torch.uint8


def test_a_loaders_own_argument_outranks_installs_even_if_it_is_the_default():
    flatload.install(cast={0: torch.float16})
    given, assigned = flatload.DataLoader(Computed(1, image), cast=None), flatload.DataLoader(Computed(1, image))
    assigned.cast = None
    loaders = given, assigned, pickle.loads(pickle.dumps(given))
    assert [next(iter(loader))[0].dtype for loader in loaders] == [torch.float32] * 3


@pytest.mark.slow
def test_lightning_rebuilds_a_loader_with_just_the_options_that_it_was_given():
    data = pytest.importorskip("lightning.pytorch.utilities.data")
    flatload.install(cast={0: torch.float16})

    class Passing(flatload.DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, **options)

    loaders = [
        kind(Computed(1, image), **given) for kind in (flatload.DataLoader, Passing) for given in ({}, {"cast": None})
    ]
    rebuilt = [data._update_dataloader(loader, [0]) for loader in loaders]
    assert [next(iter(loader))[0].dtype for loader in rebuilt] == [torch.float16, torch.float32] * 2


def test_a_budget_that_is_too_small_suggests_cast_only_where_it_can_be_passed():
    floats = Computed(1, lambda i: torch.ones(4))
    flatload.install(memory_budget="1MiB")
    with pytest.raises(flatload.MemoryBudgetError, match="or have the dataset return that field as"):
        list(DataLoader(floats, num_workers=1))
    with pytest.raises(flatload.MemoryBudgetError, match="or pass cast= to send that field as"):
        list(flatload.DataLoader(floats, num_workers=1, memory_budget="2MiB"))


@pytest.mark.parametrize("options", [{"memory_budget": "lots"}, {"budget": 1}])
def test_bad_options_install_nothing(options):
    with pytest.raises(flatload.FlatloadError, match="budget"):
        flatload.install(**options)
    assert engine_of(DataLoader(range(1))) == "torch"


def test_a_used_loaders_pickle_does_not_need_flatload():
    flatload.install()
    list(loader := DataLoader(range(1)))
    assert b"flatload" not in pickle.dumps(loader)
