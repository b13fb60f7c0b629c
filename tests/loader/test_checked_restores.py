"""A restore is exact, or else it warns where values differ and raises where samples do."""

import collections
import contextlib
import ctypes
import functools
import itertools
import multiprocessing
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from support.datasets import Computed, Holder
from support.oracle import assert_same, same_as_torch, seed_all
from support.processes import MIB
from support.resumable import BufferedStream, CountingStream, Mosaic, ShuffledStream
from support.state_machine import rng_states, set_rng_states, through_a_file
from torch.utils import data

import flatload
from flatload import FlatloadError, FlatloadWarning, WorkerCrashError
from flatload.objects.digests import digest

pytestmark = pytest.mark.filterwarnings("ignore:The iterable dataset can't save")
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def resumed_and_unbroken(make, after, make_again=None):
    seed_all()
    first = make()
    batches = iter(first)
    list(itertools.islice(batches, after))
    state, rngs = through_a_file(first.state_dict()), rng_states()
    unbroken, second = list(batches), (make_again or make)()
    second.load_state_dict(state)
    set_rng_states(rngs)
    return list(second), unbroken


class Generated(data.IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def entropy():
    return random.SystemRandom().random()


def die_once(flag):
    if not flag.exists():
        flag.touch()
        os.kill(os.getpid(), signal.SIGKILL)


# Wherever a dataset keeps an RNG

Parts = collections.namedtuple("Parts", "rng")
AUGMENTER = Holder(0, None, rng=random.Random(0))


class OwnGenerator(torch.Generator):
    pass


def in_a_closure():
    rng = np.random.default_rng()

    class Noise(Computed):
        def __getitem__(self, index):
            return rng.random()

    return Noise(200, None)


def in_a_default_argument():
    class Noise(Computed):
        def __getitem__(self, index, rng=random.Random()):  # noqa: B008
            return rng.random()

    return Noise(200, None)


def in_a_globals_attribute():
    AUGMENTER.rng = random.Random()
    return Computed(200, lambda index: AUGMENTER.rng.random())


def held(read, **attributes):
    return lambda: Holder(200, read, **{name: make() for name, make in attributes.items()})


def seeded_subclass():
    return OwnGenerator().manual_seed(int(entropy() * 1e9))


HOMES = {
    "closure": in_a_closure,
    "default argument": in_a_default_argument,
    "global": in_a_globals_attribute,
    "namedtuple": held(lambda self, i: self.parts.rng.random(), parts=lambda: Parts(np.random.default_rng())),
    "subclass": held(lambda self, i: torch.rand((), generator=self.rng), rng=seeded_subclass),
    "deque": held(lambda self, i: self.rngs[0].random(), rngs=lambda: collections.deque([random.Random()])),
    "object array": held(lambda self, i: self.rngs[0].random(), rngs=lambda: np.array([random.Random()])),
    "among settings": held(
        lambda self, i: self.settings["rng"].random(),
        settings=lambda: {**dict.fromkeys(range(700), 1), "rng": random.Random(), **dict.fromkeys(range(700, 999))},
    ),
    # Each is used too seldom for a check to notice that it was missed.
    "long list": held(
        lambda self, i: self.sources[i % 100 * 40].random(),
        sources=lambda: [np.random.default_rng() for _ in range(4200)],
    ),
}


@WORKERS
@pytest.mark.parametrize("home", HOMES)
def test_an_unseeded_rng_is_found_and_restored(home, workers):
    assert_same(*resumed_and_unbroken(lambda: flatload.DataLoader(HOMES[home](), num_workers=workers), 170))


def test_an_unseeded_rng_is_restored_for_workers_that_had_delivered_nothing_and_for_later_epochs():
    first, second = (flatload.DataLoader(HOMES["namedtuple"](), 20, num_workers=2) for _ in range(2))
    batches = iter(first)
    second.load_state_dict(first.state_dict())
    assert_same([list(second), list(second)], [list(batches), list(first)])


rng = random.Random(0)


def test_a_global_that_only_shares_an_attributes_name_is_left_alone():
    first, second = (flatload.DataLoader(Holder(4, lambda self, i: self.rng, rng=1)) for _ in range(2))
    next(iter(first))
    state = first.state_dict()
    rng.random()
    before = rng.getstate()
    second.load_state_dict(state)
    assert len(list(second)) == 3 and rng.getstate() == before


# What no snapshot holds


def test_a_buffer_of_recent_samples_is_filled_by_reading_the_epoch_again():
    with pytest.warns(FlatloadWarning, match="read again from its start"):
        assert_same(*resumed_and_unbroken(lambda: flatload.DataLoader(Mosaic(400), shuffle=True, num_workers=2), 300))


def test_a_buffer_without_workers_is_warned_of():
    with pytest.warns(FlatloadWarning, match=r"probably dataset.recent, which is too large"):
        resumed, unbroken = resumed_and_unbroken(lambda: flatload.DataLoader(Mosaic(), 4, shuffle=True), 8)
    assert_same(*([batch["id"] for batch in run] for run in (resumed, unbroken)))


@WORKERS
def test_a_state_that_leaves_out_a_shuffle_buffer(workers):
    with pytest.warns(FlatloadWarning, match="read again from its start"):
        assert_same(*resumed_and_unbroken(lambda: flatload.DataLoader(BufferedStream(400), 8, num_workers=workers), 30))


@WORKERS
def test_other_data_of_the_same_length(workers):
    texts = ([f"{word} {index}" for index in range(90)] for word in ("one", "other"))
    before, after = (functools.partial(flatload.DataLoader, one, 5, num_workers=workers) for one in texts)
    with pytest.warns(FlatloadWarning, match="data has changed"):
        resumed_and_unbroken(before, 6, after)


def test_unseeded_noise_is_not_worth_reading_the_epoch_again():
    reads = torch.zeros((), dtype=torch.int64).share_memory_()

    def read(index):
        time.sleep(0.001)
        reads.add_(1)
        return index, entropy()

    def make():
        reads.zero_()
        return flatload.DataLoader(Computed(1000, read), None, num_workers=1)

    with pytest.warns(FlatloadWarning, match="unseeded RNG") as caught:
        resumed, _ = resumed_and_unbroken(make, 990)
    assert [sample[0] for sample in resumed] == list(range(990, 1000)) and reads < 500
    assert sum(warning.category is FlatloadWarning for warning in caught) == 1


@WORKERS
@pytest.mark.parametrize("after", [1, 7])
def test_a_stream_with_unseeded_noise_warns(workers, after):
    stream = Generated(lambda: ((number, torch.ones(2), entropy()) for number in range(40)))
    with pytest.warns(FlatloadWarning, match=r"same samples .* batch\[2\] came out"):
        resumed, unbroken = resumed_and_unbroken(lambda: flatload.DataLoader(stream, 4, num_workers=workers), after)
    assert_same(*([batch[0] for batch in run] for run in (resumed, unbroken)))


@WORKERS
def test_a_stream_with_an_unseeded_order_raises_though_its_other_fields_are_the_same(workers):
    def generate():
        for number in random.SystemRandom().sample(range(400), 400):
            yield {"number": number, "mask": 1, "noise": random.random()}

    with pytest.raises(FlatloadError, match=r"other samples \(batch\['number'\] differed\)"):
        resumed_and_unbroken(lambda: flatload.DataLoader(Generated(generate), 8, num_workers=workers), 7)


@WORKERS
def test_an_error_on_the_way_to_the_saved_place(workers):
    def offline():
        yield from range(3)
        raise ConnectionError("the store is down")

    first, second = (flatload.DataLoader(Generated(one), num_workers=workers) for one in (lambda: range(20), offline))
    list(itertools.islice(first, 16))
    second.load_state_dict(state := first.state_dict())
    with pytest.raises(FlatloadError, match="ConnectionError: the store is down"):
        list(second)
    assert second.state_dict() == state


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_iterator_that_outlasts_a_pass_is_warned_of_between_epochs(options):
    class Endless(data.IterableDataset):
        def __init__(self):
            self.source = itertools.count()

        def __iter__(self):
            return itertools.islice(self.source, 4)

    first, second = (flatload.DataLoader(Endless(), **options) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.warns(FlatloadWarning, match="dataset.source could not be saved"):
        list(second)


def test_a_change_that_the_training_loop_made_to_a_stream_is_kept():
    class Weighted(CountingStream):
        weight = 1

        def samples(self, mine):
            return (sample["id"] * self.weight for sample in super().samples(mine))

        def state_dict(self):
            return {**super().state_dict(), "weight": self.weight}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.weight = state["weight"]

    for changed_after in (4, 8):
        first, second = (flatload.DataLoader(Weighted(), 4) for _ in range(2))
        batches = iter(first)
        for step in range(1, 9):
            next(batches)
            first.dataset.weight += step == changed_after
        second.load_state_dict(first.state_dict())
        assert_same(list(second), list(batches))


def test_a_shared_epoch_still_reaches_a_restored_worker():
    class Shared(data.IterableDataset):
        def __init__(self):
            self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

        def __iter__(self):
            yield from (10 * self.epoch.item() + number for number in range(4))

    first, second = (flatload.DataLoader(Shared(), None, num_workers=1, persistent_workers=True) for _ in range(2))
    list(first)
    first.dataset.epoch += 1
    second.dataset.epoch += 1
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == [11, 12, 13]
    second.dataset.epoch += 1
    assert list(second) == [20, 21, 22, 23]


def test_batches_that_cannot_be_read_are_not_taken_for_the_same():
    stream = Generated(lambda: ((letter for letter in "ab") for _ in range(9)))
    first, second = (flatload.DataLoader(stream, None, collate_fn=lambda sample: sample) for _ in range(2))
    list(itertools.islice(first, 4))
    second.load_state_dict(first.state_dict())
    with pytest.warns(FlatloadWarning, match="couldn't be checked"):
        assert len(list(second)) == 5


def test_a_stream_that_reads_a_queue_is_not_read_again_to_resume():
    jobs = multiprocessing.SimpleQueue()
    list(map(jobs.put, [*range(4), None]))
    first, second = (flatload.DataLoader(Generated(lambda: iter(jobs.get, None)), 2, num_workers=1) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(FlatloadError, match="from a queue"):
        list(second)


# Crashes


@pytest.mark.parametrize("kind", [ShuffledStream, BufferedStream, Mosaic])
def test_a_killed_worker_is_replaced_exactly_whatever_it_kept(kind):
    def consume(loader):
        batches = iter(loader)
        first = list(itertools.islice(batches, 150))
        if isinstance(loader, flatload.DataLoader):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
        return [{name: value.tolist() for name, value in batch.items()} for batch in (*first, *batches)]

    with pytest.warns(FlatloadWarning):
        assert same_as_torch(kind(200), consume=consume, num_workers=2).stats().crashes == 1


@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize("fatal", [0, 5, 21])
@pytest.mark.parametrize("source", ["queue", "folder", "list"])
def test_a_stream_that_is_used_up_by_reading_ends_in_an_error(tmp_path, source, fatal):
    jobs = multiprocessing.SimpleQueue()
    for job in range(24):
        jobs.put(job)
        (tmp_path / f"{job:02}.job").touch()

    def claim():
        for path in sorted(tmp_path.glob("*.job")):
            path.unlink()
            yield int(path.stem)

    def generate():
        for job in {"queue": (jobs.get() for _ in range(24)), "folder": claim(), "list": range(24)}[source]:
            if job == fatal:
                die_once(tmp_path / "died")
            yield job

    with contextlib.nullcontext() if source == "list" else pytest.raises(WorkerCrashError, match="queue"):
        assert torch.cat(list(flatload.DataLoader(Generated(generate), 8, num_workers=1))).tolist() == list(range(24))


# Recycling


def leak(size=MIB):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(size), 1, size)


def leaking(samples):
    leak(MIB * len(samples))
    return data.default_collate(samples)


TIGHT = {"batch_size": 2, "num_workers": 1, "collate_fn": leaking, "memory_budget": "60MiB"}


@pytest.mark.parametrize("kind", [BufferedStream, Mosaic])
def test_a_worker_that_cannot_be_restored_exactly_is_not_recycled(kind):
    with pytest.warns(FlatloadWarning, match="can't be replaced, because a new one would give other batches"):
        assert same_as_torch(kind(70), consume=list, **TIGHT).stats().replacements == 0


def test_a_worker_whose_batches_no_two_runs_repeat_is_recycled():
    loader = flatload.DataLoader(Computed(90, lambda index: (index, entropy())), **TIGHT)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.cat([batch[0] for batch in loader]).tolist() == list(range(90))
    assert loader.stats().replacements and any("unseeded RNG" in str(one.message) for one in caught)


def test_a_stream_that_has_a_state_but_reads_a_queue_is_not_recycled():
    jobs = multiprocessing.Queue()
    list(map(jobs.put, range(70)))

    class Jobs(CountingStream):
        def samples(self, mine):
            return (jobs.get() for _ in super().samples(mine))

    with pytest.warns(FlatloadWarning, match="takes its samples from a queue"):
        assert torch.cat(list(flatload.DataLoader(Jobs(70), **TIGHT))).tolist() == list(range(70))


# Digests


class Box:
    def __init__(self, content):
        self.content = content


VALUES = [
    lambda n: torch.arange(100_000).reshape(100, -1).T * n,
    lambda n: torch.full((3,), n, dtype=torch.bfloat16, requires_grad=True),
    lambda n: [{"boxes": np.full((k, 4), n)} for k in range(100)],
    lambda n: [f"caption {k * n}" for k in range(999)],
    lambda n: {"text": b"x" * 99_999 * n},
    lambda n: Box({(1, 2): {str(n), "a"}}),
    lambda n: collections.UserDict(ids=np.array([n, None])),
    lambda n: np.array([(1, f"name {n}")], [("number", int), ("name", object)]),
    lambda n: {**dict.fromkeys(range(500)), "last": n},
    lambda n: torch.nested.nested_tensor([torch.ones(2), torch.ones(3) * n], layout=torch.jagged),
    lambda n: (torch.eye(3) * n).to_sparse_csr(),
    lambda n: signal.Signals(n),
    lambda n: pytest.importorskip("pandas").DataFrame({"id": [n, 5], "text": ["a", "b"]}),
    lambda n: pytest.importorskip("pyarrow").table({"id": [n, 5]}),
]


@pytest.mark.parametrize("make", VALUES)
def test_a_digest_tells_values_apart(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def slow_numbers(flag=None, stuck=False):
    for number in range(60):
        time.sleep(600 if stuck and number == 3 else 0.08)
        if flag and number == 55:
            die_once(flag)
        yield number


def test_a_resume_may_take_longer_than_the_timeout():
    resumed, unbroken = resumed_and_unbroken(
        lambda: flatload.DataLoader(Generated(slow_numbers), None, num_workers=1, timeout=3), 55
    )
    assert resumed == unbroken == list(range(55, 60))


def test_a_recovery_may_take_longer_than_the_timeout(tmp_path):
    dataset = Generated(functools.partial(slow_numbers, tmp_path / "died"))
    with pytest.warns(FlatloadWarning):
        assert list(flatload.DataLoader(dataset, None, num_workers=1, timeout=3)) == list(range(60))


def test_a_restore_that_gets_stuck_times_out():
    def make(stuck=False):
        dataset = Generated(functools.partial(slow_numbers, stuck=stuck))
        return flatload.DataLoader(dataset, None, num_workers=1, timeout=3)

    with pytest.raises(RuntimeError, match="timed out after 3 seconds"):
        resumed_and_unbroken(make, 10, functools.partial(make, stuck=True))


def draw_from_a_late_rng(dataset, index):
    if index == 200:
        dataset.rngs["late"] = random.Random(1)
    if index == 400:
        dataset.rng = np.random.default_rng(2)
    return [rng.random() for rng in (dataset.rngs.get("late"), dataset.rng) if rng]


@pytest.mark.filterwarnings("error::flatload.FlatloadWarning")
@pytest.mark.parametrize("after", [390, 590])
def test_an_rng_that_is_created_late_is_in_the_next_snapshot(monkeypatch, after):
    monkeypatch.setattr("flatload.loader.checkpoint.snapshots.OVERHEAD", 100)
    resumed, unbroken = resumed_and_unbroken(
        lambda: flatload.DataLoader(Holder(600, draw_from_a_late_rng, rng=None, rngs={}), None, num_workers=1), after
    )
    assert resumed == unbroken
