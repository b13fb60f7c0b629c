"""Exceptions arrive as torch delivers them."""

import threading
import time

import numpy as np
import pytest
import torch
from support.datasets import Computed
from support.oracle import same_as_torch
from torch.utils.data import IterableDataset

import flatload


class NeedsTwoError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def outcomes(loader, steps=8):
    """Each batch, or the type and first line of what was raised in its place."""
    batches, seen = iter(loader), []
    for _ in range(steps):
        try:
            seen.append(next(batches))
        except Exception as error:
            seen.append((type(error).__name__, str(error).split("\n")[0]))
    if loader.num_workers:
        batches._shutdown_workers()  # Left to the collector, torch's takes 5 s a worker.
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("key"), NeedsTwoError(1, 2), StopIteration()])
def test_an_exception_takes_its_batchs_turn_and_the_epoch_goes_on(error, workers):
    def read(index):
        if index == 3:
            raise error
        return index

    same_as_torch(Computed(6, read), consume=outcomes, num_workers=workers)


def broken(index):
    raise OSError("disk on fire")


def test_the_workers_traceback_is_in_the_message(start_method):
    loader = flatload.DataLoader(Computed(2, broken), num_workers=1, multiprocessing_context=start_method)
    with pytest.raises(OSError, match=r"(?s)Caught OSError in DataLoader worker process 0.*in broken.*disk on fire"):
        list(loader)


def test_failed_worker_init_fn_surfaces_on_that_workers_first_batch():
    same_as_torch(
        range(8), consume=lambda loader: outcomes(loader, 2), num_workers=2, worker_init_fn=lambda w: 1 / (w - 1)
    )


class BreaksOff(IterableDataset):
    def __iter__(self):
        yield 1
        raise ValueError("cut")


@pytest.mark.parametrize("workers", [0, 2])
def test_exception_in_a_stream(workers):
    same_as_torch(BreaksOff(), consume=outcomes, num_workers=workers)


@pytest.mark.parametrize(
    "read",
    [
        lambda i: torch.zeros(i + 1),
        lambda i: torch.zeros(30_000 + i),
        lambda i: torch.zeros(2, dtype=[torch.int64, torch.float32][i % 2]),
        lambda i: torch.zeros(2, dtype=[torch.float32, torch.float64][i % 2]),
        lambda i: torch.zeros(2, requires_grad=True),
        lambda i: np.zeros(i + 1),
        lambda i: np.zeros(2, [np.int64, np.float32][i % 2]),
        lambda i: np.array(["text"]),
        lambda i: None,
    ],
)
def test_collate_rules_are_torchs(read):
    same_as_torch(Computed(4, read), consume=lambda loader: outcomes(loader, 2), batch_size=2, num_workers=1)


def test_a_batch_that_cannot_be_pickled_raises_where_torch_would_hang():
    with pytest.raises(TypeError, match="pickle"):
        list(flatload.DataLoader(range(2), num_workers=1, collate_fn=lambda samples: threading.Lock()))


def test_an_exception_of_a_local_class_still_arrives():
    class LocalError(Exception):
        pass

    def read(index):
        raise LocalError("inner")

    with pytest.raises(RuntimeError, match="LocalError: inner"):
        list(flatload.DataLoader(Computed(1, read), num_workers=1))


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_timeout(method):
    loader = flatload.DataLoader(Computed(1, lambda i: time.sleep(3)), num_workers=1, timeout=0.1, worker_method=method)
    with pytest.raises(RuntimeError, match="timed out after"):
        list(loader)


@pytest.mark.parametrize("options", [{"timeout": 1}, {"num_workers": 1, "prefetch_factor": 0}])
def test_settings_that_torch_refuses_only_at_iter(options):
    loader = flatload.DataLoader(range(2), **options)
    with pytest.raises(AssertionError):
        iter(loader)
