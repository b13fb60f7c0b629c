"""Without a device, the accelerator's presence is simulated, and batches record their own pinning."""

import multiprocessing
import os
import threading
import time

import pytest
import torch
from support.datasets import Computed, Holder, image
from support.oracle import same_as_torch
from support.processes import eventually, in_fresh_process

import flatload
from flatload import _torch
from flatload.loader.transport.receiver import BackgroundReceiver


class Pinnable:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        if self.samples == [2]:
            raise MemoryError("no room")
        return self.samples, threading.current_thread() is threading.main_thread()


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda device: None)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_in_order_and_a_failure_takes_its_batchs_turn(accelerator, workers):
    batches = iter(flatload.DataLoader(range(4), collate_fn=Pinnable, pin_memory=True, num_workers=workers))
    assert [next(batches), next(batches)] == [([0], not workers), ([1], not workers)]
    with pytest.raises(MemoryError, match="no room"):
        next(batches)
    assert list(batches) == [([3], not workers)]


class Announcing:
    pinned = None

    def __init__(self, samples):
        time.sleep(0.05)
        self.samples = samples

    def pin_memory(self):
        self.pinned.append(self.samples[0])
        return self.samples[0]


@pytest.mark.parametrize("options", [{}, {"seeding": "sample"}, {"worker_method": "thread"}], ids=str)
@pytest.mark.parametrize("prefetch_factor", [1, 4])
def test_the_next_batch_and_no_other_is_pinned_while_the_loop_works(accelerator, monkeypatch, prefetch_factor, options):
    monkeypatch.setattr(Announcing, "pinned", pinned := [])
    options = {"num_workers": 1, "prefetch_factor": prefetch_factor, **options}
    loader = flatload.DataLoader(range(5), collate_fn=Announcing, pin_memory=True, **options)
    for step in loader:
        assert eventually(lambda step=step: pinned == list(range(min(step + 2, 5))), 20)
        assert loader.state_dict()["delivered"] == loader.stats().batches == step + 1


def test_a_crash_while_the_loop_works_is_raised_by_the_next_step(accelerator):
    batches = iter(
        flatload.DataLoader(Computed(4, lambda i: i and os._exit(1)), pin_memory=True, num_workers=1, collate_fn=len)
    )
    with pytest.warns(flatload.FlatloadWarning), pytest.raises(flatload.WorkerCrashError, match="at index 1"):
        for _ in batches:
            time.sleep(1)


def exit_with_a_batch_under_way():
    torch.accelerator.is_available, torch.accelerator.current_accelerator = lambda: True, lambda: torch.device("cuda")
    torch.accelerator.current_device_index = torch.accelerator.set_device_index = lambda *_: 0
    global batches
    slow = Computed(4, lambda i: time.sleep(600 * i))
    batches = iter(flatload.DataLoader(slow, pin_memory=True, num_workers=1, collate_fn=len))
    return next(batches)


@pytest.mark.slow
def test_the_program_exits_without_waiting_for_the_next_batch():
    assert in_fresh_process(exit_with_a_batch_under_way) == 1


@pytest.mark.parametrize("closer", ["the step", "another thread", "a child"])
def test_closing_never_waits_for_a_step_and_cleans_up_after_it(closer):
    receiver, began, may_end, events = BackgroundReceiver(), threading.Event(), threading.Event(), []

    def close():
        receiver.close(lambda: events.append("cleaned"))

    def step():
        if closer == "the step":
            close()
        began.set()
        may_end.wait()
        events.append("stepped")

    receiver.start(step)
    began.wait()
    if closer == "a child":
        (child := multiprocessing.Process(target=close)).start()
        child.join()
    if closer != "the step":
        close()
    may_end.set()
    assert eventually(lambda: events == ["stepped", "cleaned"], 20)


def test_the_budget_counts_what_the_pinned_allocator_rounds_up_to(accelerator, monkeypatch):
    monkeypatch.setattr(_torch, "pin", torch.clone)

    def make(pin_memory, size):
        dataset = Computed(4, lambda _: torch.empty(33 << 20, dtype=torch.uint8))
        return flatload.DataLoader(dataset, None, num_workers=1, pin_memory=pin_memory, memory_budget=size)

    assert len(list(make(False, "150MiB"))) == 4
    with pytest.raises(flatload.MemoryBudgetError, match="128 MiB is for pin_memory"):
        list(make(True, "150MiB"))
    assert len(list(loader := make(True, "300MiB"))) == 4 and loader.stats().pinned_bytes == 3 * 64 << 20


class OnAGpu(torch.Generator):
    device = torch.device("cuda")

    def get_state(self):
        os._exit(1)  # As CUDA does in a forked process.

    manual_seed = get_state


@pytest.mark.parametrize("seeding", ["worker", "sample"])
def test_a_gpus_generator_is_left_alone(seeding):
    dataset = Holder(200, lambda _, index: index, generator=OnAGpu())
    loader = flatload.DataLoader(dataset, 2, num_workers=1, seeding=seeding)
    assert len(list(loader)) == 100 and loader.state_dict()["finished"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_after_cuda_has_started():
    torch.zeros(1, device="cuda")
    loader = same_as_torch(Computed(40, image), batch_size=4, pin_memory=True, num_workers=2)
    assert all(pictures.is_pinned() and labels.is_pinned() for pictures, labels in loader)
