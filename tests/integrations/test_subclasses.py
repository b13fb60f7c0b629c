"""Subclasses of torch's loader under `install()`: served with the same batches, or declined with one warning."""

import copy
import itertools
import multiprocessing
import os
import threading
import warnings

import pytest
import torch
from support.datasets import Computed, OwnGenerators, Stream
from support.oracle import assert_same, global_draws, seed_all
from support.processes import eventually, output_of, python, running
from torch.utils.data import DataLoader, dataloader

import flatload


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    """As YOLO's trainers and timm keep their workers."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
        self.batches = super().__iter__()

    def __iter__(self):
        yield from itertools.islice(self.batches, len(self.batch_sampler.sampler))


class Direct(DataLoader):
    def __iter__(self):
        return self._get_iterator()


class Resetting(DataLoader):
    batches = None

    def __iter__(self):
        if self.batches is None:
            self.batches = self._get_iterator()
        else:
            self.batches._reset(self)
        return self.batches


class Choosing(DataLoader):
    def _get_iterator(self):
        if self.num_workers:
            return dataloader._MultiProcessingDataLoaderIter(loader=self)
        return dataloader._SingleProcessDataLoaderIter(self)


class Lazy(DataLoader):
    def __iter__(self):
        self.batches = None
        return self

    def __next__(self):
        self.batches = self.batches or super().__iter__()
        return self.batches._next_data()


@pytest.mark.parametrize("kind", [Endless, Direct, Resetting, Choosing, Lazy])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=len)
def test_the_same_batches_from_our_engine(kind, options):
    def run():
        seed_all()
        loader = kind(OwnGenerators(9), 2, shuffle=True, **options)
        return loader, copy.deepcopy([(batch, global_draws()) for _ in range(3) for batch in loader])

    theirs = run()[1]
    flatload.install()
    loader, ours = run()
    assert_same(ours, theirs)
    assert flatload.stats(loader).batches == 15


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_iterator_takes_up_a_loaded_state(workers):
    flatload.install()
    loader, resumed = (Endless(Computed(9, int), 2, shuffle=True, num_workers=workers) for _ in range(2))
    list(loader), next(iter(loader))
    state, rngs = flatload.state_dict(loader), torch.get_rng_state()
    expected = list(loader)
    torch.set_rng_state(rngs)
    flatload.load_state_dict(resumed, state)
    assert_same(list(resumed), expected)


def test_a_subclass_can_stop_the_workers_as_it_does_torchs():
    flatload.install()
    (alone := Endless(range(4), 2)).batches._shutdown_workers()
    assert len(list(alone)) == 2
    batches = Endless(Computed(4, int), 2, num_workers=2).batches
    pids = [worker.pid for worker in batches._workers]
    for worker in batches._workers:
        worker.terminate()
    batches._shutdown_workers()
    assert len(pids) == 2 and eventually(lambda: not running(pids), 30)


class OwnIterator(dataloader._MultiProcessingDataLoaderIter):
    def _next_data(self):
        return -super()._next_data()


class WithOwnClass(DataLoader):
    def _get_iterator(self):
        return OwnIterator(self)


class WithOwnIterator(DataLoader):
    def _get_iterator(self):
        return iter([0, -1])


class WithOwnLoop(DataLoader):
    def __iter__(self):
        yield from (0, -1)


class Threads(multiprocessing.context.SpawnContext):
    class Process(threading.Thread):
        pass


@pytest.mark.parametrize("kind", [WithOwnClass, WithOwnIterator, WithOwnLoop])
def test_a_loader_with_workers_that_we_cannot_serve_warns_once(kind):
    flatload.install()
    loader = kind(range(2), num_workers=1)
    with pytest.warns(flatload.FlatloadWarning, match="runs on torch's own") as caught:
        assert list(loader) == list(loader) == [0, -1]
    assert sum(one.category is flatload.FlatloadWarning for one in caught) == 1
    assert "shares nothing" in str(flatload.explain(loader))
    with pytest.raises(flatload.FlatloadError, match="doesn't run on flatload's engine"):
        flatload.state_dict(loader)


def test_workers_that_are_threads_are_left_to_torch():
    flatload.install()
    loader = DataLoader(range(2), num_workers=1, multiprocessing_context=Threads())
    assert "starts threads" in str(flatload.explain(loader))


def test_a_subclass_that_reads_from_another_loader_is_not_warned_of():
    class Outer(DataLoader):
        def __iter__(self):
            yield from DataLoader(Computed(1, lambda _: os.getpid()), None, num_workers=1)

    flatload.install()
    assert list(Outer(range(2), num_workers=1)) != [os.getpid()]


def test_workers_from_before_install_are_replaced():
    loader = DataLoader(Computed(4, int), num_workers=1, persistent_workers=True)
    list(loader)
    flatload.install()
    assert len(list(loader)) == flatload.stats(loader).batches == 4


@pytest.mark.parametrize("function", [flatload.state_dict, flatload.stats])
def test_the_functions_say_what_is_missing(function):
    with pytest.raises(flatload.FlatloadError, match=r"install\(\) hasn't been called"):
        function(DataLoader(range(2)))
    with pytest.raises(TypeError, match="A list is neither"):
        function([])
    assert function(flatload.DataLoader(range(2)))


class Outrunning(Stream):
    def __len__(self):
        return 1


def complaints(kind, dataset, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loader = kind(dataset, **options)
            len(loader), list(loader)
        except AssertionError as error:
            return [(AssertionError, str(error))]
    names_the_caller = torch.__version__ >= "2.14"  # Some earlier ones gave their own file as a warning's place.
    found = (((warning.category, names_the_caller and warning.filename), str(warning.message)) for warning in caught)
    return list(dict.fromkeys(found))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"pin_memory": True, "pin_memory_device": "cuda"},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
        {"num_workers": len(os.sched_getaffinity(0)) + 1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Exception ignored .* _MultiProcessingDataLoaderIter.__del__")  # torch's own.
def test_warnings_and_errors_begin_with_torchs_words(options):
    if options.get("num_workers", 0) > 9:
        pytest.skip("too many cores to outnumber")
    if "pin_memory_device" in options and torch.__version__ < "2.7":
        pytest.skip("this torch would use the device")
    dataset = Outrunning(2)
    theirs, ours = (complaints(kind, dataset, **options) for kind in (DataLoader, flatload.DataLoader))
    assert theirs and [kind for kind, _ in ours] == [kind for kind, _ in theirs]
    for (_, our_text), (_, their_text) in zip(ours, theirs, strict=True):
        assert our_text.startswith(their_text.partition(" could be caused")[0])


UNFINISHED = """
import torch, flatload
flatload.install()
class Mine(torch.utils.data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()
print(int(next(batches := iter(Mine(range(8), num_workers=1)))))
"""


@pytest.mark.slow
def test_an_unfinished_generator_is_silent_at_exit():
    assert output_of(python("-c", UNFINISHED)) == ("0\n", "")
