"""Each workload runs in a fresh process, with our loader and then torch's, under which it is seen to grow."""

import collections
import gc
import itertools
import multiprocessing
import os
import pathlib
import warnings

import pytest
import torch
from support.datasets import Computed, Holder, OwnGenerators, records
from support.processes import MIB, in_fresh_process

import flatload
from flatload.loader.budget import peaks
from flatload.memory import mirror
from flatload.memory.usage import footprint, kernel_fields
from flatload.sharing import copy_on_read, source

pytestmark = pytest.mark.slow
LOADERS = flatload.DataLoader, torch.utils.data.DataLoader


def growth(loader, every, epochs=1):
    """The peak footprint beyond what it was before."""
    before = footprint().total
    steps = itertools.chain.from_iterable(itertools.repeat(loader, epochs))
    return max(footprint().total for step, _ in enumerate(steps) if step % every == every - 1) - before


def read_box(dataset, index):
    record = dataset.records[index]
    return len(record["path"]), record["label"], sum(record["box"])


def over_records(method, count, workers):
    if method == "forkserver":
        multiprocessing.set_forkserver_preload([__name__, "flatload.loader.workers.worker", "flatload.sharing.spawned"])
        list(flatload.DataLoader([0], num_workers=1, multiprocessing_context=method))  # Start its server.
    dataset = Holder(count, read_box, records=records(count))
    options = {"shuffle": True, "num_workers": workers, "multiprocessing_context": method}
    # Ours has to stay flat through a second epoch, and torch's has to grow within the first.
    ours, theirs = (kind(dataset, 1000, **options) for kind in LOADERS)
    return growth(ours, count // 4000, epochs=2), growth(theirs, count // 4000)


def test_records_under_fork():
    ours, theirs = in_fresh_process(over_records, "fork", 300_000, 3)
    assert ours < 90 * MIB and theirs > 300 * MIB


def over_a_split():
    """Its records have a second holder, a tensor and a path, and the loop makes full collections."""
    whole = [record | {"ids": torch.arange(4), "file": pathlib.Path(record["path"])} for record in records(140_000)]
    dataset, grown = Holder(126_000, read_all, records=whole[:126_000]), []
    for kind in LOADERS:
        before = footprint().total
        for step, _ in enumerate(kind(dataset, 3500, shuffle=True, num_workers=2)):
            if step == 30:
                gc.collect()
                grown.append(footprint().total - before)
    return grown


def read_all(dataset, index):
    return len(dataset.records[index]["ids"]) + len(os.fspath(dataset.records[index]["file"]))


def test_a_split_under_fork():
    ours, theirs = in_fresh_process(over_a_split)
    assert ours < 0.5 * theirs, (ours / MIB, theirs / MIB)


def test_without_the_extension_a_forked_loader_says_so_once(monkeypatch):
    monkeypatch.setattr(copy_on_read, "AVAILABLE", False)
    monkeypatch.setattr(source, "WORTH_A_WARNING", MIB)
    loader = flatload.DataLoader(Holder(5000, read_box, records=records(5000)), 2500, num_workers=2)
    with pytest.warns(flatload.FlatloadWarning, match="without its C extension. Install a C compiler") as said:
        assert len([*loader, *loader]) == 4
    assert sum(one.category is flatload.FlatloadWarning for one in said) == 1 and not loader.stats().shared


def test_records_that_are_sent_to_workers():
    ours, theirs = in_fresh_process(over_records, "forkserver", 200_000, 2)
    assert theirs - ours > 134 * MIB


def before_and_after_share():
    empty = footprint().total
    dataset = Holder(400_000, read_box, records=records(400_000))
    plain = footprint().total
    flatload.share(dataset)
    return plain - empty, footprint().total - empty


def test_share_returns_the_heap():
    plain, shared = in_fresh_process(before_and_after_share)
    assert shared < plain / 3


def first_shuffled_batches():
    """The peak only ever rises, so the smaller cases go first."""
    rows, before, sizes = range(10_000_000), kernel_fields(os.getpid(), "status")["VmRSS"], []
    for kind, distributed in list(itertools.product(LOADERS, (False, True)))[:3]:
        order = {"sampler": torch.utils.data.DistributedSampler(rows, 2, 0)} if distributed else {"shuffle": True}
        next(iter(kind(rows, 4, **order)))
        sizes.append((kernel_fields(os.getpid(), "status")["VmHWM"] - before) / len(rows))
    return sizes


def test_a_shuffle_takes_at_most_8_bytes_a_row():
    *ours, theirs = in_fresh_process(first_shuffled_batches)
    assert len(ours) == 2 and max(ours) <= 8 and theirs > 35


def with_a_leak():
    dataset = OwnGenerators(2000, leak=MIB // 4)
    ours = growth(flatload.DataLoader(dataset, 8, num_workers=2, memory_budget="200MiB"), 4)
    return ours, growth(torch.utils.data.DataLoader(dataset, 8, num_workers=2), 40)


def with_a_slow_consumer(method):
    dataset = Computed(60 * 16, lambda i: torch.ones(1024, 256))
    options = {"memory_budget": "300MiB", "worker_method": method}
    return growth(flatload.DataLoader(dataset, 16, num_workers=4, prefetch_factor=10, **options), 1)


def test_the_budget_holds_against_a_leak():
    ours, theirs = in_fresh_process(with_a_leak)
    assert ours < 220 * MIB < 440 * MIB < theirs


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_the_budget_holds_against_deep_prefetch(method):
    assert in_fresh_process(with_a_slow_consumer, method) < 330 * MIB


def read_tensor(dataset, index):
    return int(dataset.records[index][0])


def over_small_tensors():
    """A deque isn't copied on read. Three workers can give their pages back, and two are warned of."""
    mirror.LEAST_SAVING = source.WORTH_A_WARNING = 32 * MIB  # In proportion to this small dataset.
    mirror._PAGES_PER_PASS //= 4
    tensors = collections.deque(torch.full((2,), i) for i in range(60_000))
    dataset, results = Holder(60_000, read_tensor, records=tensors), {}
    for which, workers in ((0, 8), (0, 2), (1, 8)):
        peaks._FIRST_LOOK_SECONDS, peaks._SHARE = (0.05, 0.5) if workers == 2 else (2, 0.01)
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            loader = LOADERS[which](dataset, 250, shuffle=True, num_workers=workers, persistent_workers=True)
            before, order = footprint().total, torch.cat(list(loader)).tolist()
            said = [str(warning.message) for warning in caught if warning.category is flatload.FlatloadWarning]
        results[f"{which} {workers}"] = footprint().total - before, said, hash(tuple(order))
        del loader
    return results


@pytest.mark.skipif(not mirror.AVAILABLE, reason="needs the C extension")
def test_workers_give_back_what_they_copied_or_else_the_attribute_is_named():
    results = in_fresh_process(over_small_tensors)
    (ours, silence, order), (_, said, _), (theirs, _, torchs_order) = results.values()
    assert order == torchs_order and not silence and ours < 0.6 * theirs, results
    assert len(said) == 1 and "of dataset.records by reading it" in said[0] and "deque" in said[0]
