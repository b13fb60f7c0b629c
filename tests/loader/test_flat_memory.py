"""Each workload runs in a fresh process, with both loaders, so that it is seen to grow under torch's."""

import itertools
import os
import warnings

import pytest
import torch
from support.datasets import Computed, Holder, OwnGenerators, records
from support.processes import MIB, in_fresh_process

import flatload
from flatload.memory import mirror
from flatload.memory.usage import footprint, kernel_fields
from flatload.sharing import copy_watch

pytestmark = pytest.mark.slow
LOADERS = {"torch": torch.utils.data.DataLoader, "flatload": flatload.DataLoader}


def growth(loader, every, epochs=1):
    """The peak footprint beyond what it was before."""
    before = footprint().total
    steps = itertools.chain.from_iterable(itertools.repeat(loader, epochs))
    return max(footprint().total for step, _ in enumerate(steps) if step % every == every - 1) - before


def read_box(dataset, index):
    record = dataset.records[index]
    return len(record["path"]), record["label"], sum(record["box"])


def over_records(name, method, count, workers):
    dataset = Holder(count, read_box, records=records(count))
    loader = LOADERS[name](dataset, 1000, shuffle=True, num_workers=workers, multiprocessing_context=method)
    # Ours has to stay flat through a second epoch, and torch's has to grow within the first.
    return growth(loader, count // 10_000, epochs=2 if name == "flatload" else 1)


def test_records_under_fork():
    assert in_fresh_process(over_records, "flatload", "fork", 400_000, 3) < 120 * MIB
    assert in_fresh_process(over_records, "torch", "fork", 400_000, 3) > 450 * MIB


def test_records_under_spawn():
    ours, theirs = (in_fresh_process(over_records, name, "spawn", 200_000, 2) for name in ("flatload", "torch"))
    assert theirs - ours > 134 * MIB


def beside_other_workers(name):
    """Packing while a validation loader's workers share the heap must not copy it in the parent."""
    dataset = Holder(400_000, read_box, records=records(400_000))
    validation = LOADERS[name](range(4), num_workers=1, persistent_workers=True)
    list(validation)
    return growth(LOADERS[name](dataset, 1000, shuffle=True, num_workers=2), 40)


def test_packing_beside_another_loaders_workers():
    assert (
        in_fresh_process(beside_other_workers, "flatload")
        < 120 * MIB
        < 300 * MIB
        < in_fresh_process(beside_other_workers, "torch")
    )


def before_and_after_share():
    empty = footprint().total
    dataset = Holder(400_000, read_box, records=records(400_000))
    plain = footprint().total
    flatload.share(dataset)
    return plain - empty, footprint().total - empty


def test_share_returns_the_heap():
    plain, shared = in_fresh_process(before_and_after_share)
    assert shared < plain / 3


def first_shuffled_batch(name, distributed):
    rows = range(10_000_000)
    order = {"sampler": torch.utils.data.DistributedSampler(rows, 2, 0)} if distributed else {"shuffle": True}
    loader, before = LOADERS[name](rows, 4, **order), kernel_fields(os.getpid(), "status")["VmRSS"]
    next(iter(loader))
    return (kernel_fields(os.getpid(), "status")["VmHWM"] - before) / len(rows)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_shuffle_takes_at_most_8_bytes_a_row(distributed):
    ours, theirs = (in_fresh_process(first_shuffled_batch, name, distributed) for name in ("flatload", "torch"))
    assert ours <= 8 and theirs > 35


def with_a_leak(name):
    options = {"memory_budget": "200MiB"} if name == "flatload" else {}
    return growth(LOADERS[name](OwnGenerators(3200, leak=MIB // 4), 8, num_workers=2, **options), 4)


def with_a_slow_consumer(name, method):
    options = {"memory_budget": "300MiB", "worker_method": method} if name == "flatload" else {}
    dataset = Computed(60 * 16, lambda i: torch.ones(1024, 256))
    return growth(LOADERS[name](dataset, 16, num_workers=4, prefetch_factor=10, **options), 1)


def test_the_budget_holds_against_a_leak():
    assert in_fresh_process(with_a_leak, "flatload") < 220 * MIB < 700 * MIB < in_fresh_process(with_a_leak, "torch")


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_the_budget_holds_against_deep_prefetch(method):
    assert in_fresh_process(with_a_slow_consumer, "flatload", method) < 330 * MIB


def read_tensor(dataset, index):
    return int(dataset.records[index][0])


def over_small_tensors():
    """No means covers tensors. Three workers can give their pages back, and two are warned of."""
    mirror.LEAST_SAVING = copy_watch.WORTH_A_WARNING = 32 * MIB  # In proportion to this small dataset.
    copy_watch._SECONDS_BETWEEN_LOOKS = 0.1
    dataset, results = Holder(60_000, read_tensor, records=[torch.full((2,), i) for i in range(60_000)]), {}
    for name, workers in (("flatload", 8), ("flatload", 2), ("torch", 8)):
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            loader = LOADERS[name](dataset, 250, shuffle=True, num_workers=workers, persistent_workers=True)
            before, order = footprint().total, torch.cat(list(loader)).tolist()
            said = [str(warning.message) for warning in caught if warning.category is flatload.FlatloadWarning]
        results[f"{name} {workers}"] = footprint().total - before, said, hash(tuple(order))
        del loader
    return results


@pytest.mark.skipif(not mirror.AVAILABLE, reason="needs the C extension")
def test_workers_give_back_what_they_copied_or_else_the_attribute_is_named():
    results = in_fresh_process(over_small_tensors)
    (ours, silence, order), (_, said, _), (theirs, _, torchs_order) = results.values()
    assert order == torchs_order and not silence and ours < 0.6 * theirs, results
    assert len(said) == 1 and "of dataset.records by reading it" in said[0] and "Tensor" in said[0]
