"""What a GPU requires of a loader. The accelerator is simulated, and "meta" stands for a device that holds tensors."""

import functools
import multiprocessing.reduction
import os
import signal
import threading

import numpy as np
import pytest
import torch
from support.datasets import Computed, Holder
from support.oracle import same_as_torch
from support.processes import eventually, output_of, python
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import IterableDataset, TensorDataset

import flatload
from flatload.objects import batches


@pytest.fixture
def accelerator(monkeypatch):
    """The main thread is on device 3. Gives the names of the calls that would have started CUDA."""
    current, calls = threading.local(), []
    current.index = 3
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(
        torch.accelerator, "current_device_index", lambda: calls.append("ask") or vars(current).get("index", 0)
    )
    monkeypatch.setattr(torch.accelerator, "set_device_index", functools.partial(setattr, current, "index"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, device=None: calls.append("pin") or tensor.clone())
    return calls


def test_a_tensor_dataset_is_gathered_and_pinned_during_the_step(accelerator):
    for step, _ in enumerate(flatload.DataLoader(TensorDataset(torch.rand(8, 9)), 2, num_workers=2, pin_memory=True)):
        assert eventually(lambda step=step: accelerator.count("pin") == min(step + 2, 4))


def test_workers_are_forked_before_cuda_starts(accelerator):
    dataset = Computed(2, lambda _: len(accelerator))
    assert list(flatload.DataLoader(dataset, None, num_workers=2, pin_memory=True)) == [0, 0] and accelerator


class Located:
    def __init__(self, samples):
        self.made_on = torch.accelerator.current_device_index()

    def pin_memory(self):
        return self.made_on, torch.accelerator.current_device_index()


def test_threads_work_on_the_loops_device(accelerator):
    loader = flatload.DataLoader(range(4), collate_fn=Located, num_workers=2, worker_method="thread", pin_memory=True)
    assert list(loader) == [(3, 3)] * 4


IN_A_THREAD = """
import threading, time, torch, flatload
torch.accelerator.is_available, torch.accelerator.current_accelerator = lambda: True, lambda: torch.device("cuda")
torch.accelerator.current_device_index = torch.accelerator.set_device_index = lambda *_: 0
torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
batches = iter(flatload.DataLoader(range(9), num_workers=1, pin_memory=True))
next(batches)
def go_on():
    threading.main_thread().join()
    print(len(list(batches)))
    torch.Tensor.pin_memory = lambda tensor, device=None: [torch.rand(500, 500).sort() for _ in range(20)]
    next(left := iter(flatload.DataLoader(range(9), num_workers=1, pin_memory=True, prefetch_factor=4)))
    time.sleep(0.05)
threading.Thread(target=go_on).start()
"""


@pytest.mark.slow
def test_pinning_goes_on_after_the_main_thread_has_ended_and_is_stopped_at_exit():
    assert output_of(python("-c", IN_A_THREAD)) == ("8\n", "")


class Watched(list):
    looks = 0

    def __iter__(self):
        Watched.looks += 1
        return super().__iter__()


def test_pinning_does_not_enter_objects_that_torch_leaves_alone(accelerator):
    sample = type("Sample", (), {})()
    sample.owner = [torch.ones(1 << 20)]
    loader = flatload.DataLoader([0, 1, 2], None, collate_fn=lambda _: [sample, torch.ones(256)], pin_memory=True)
    assert len(list(loader)) == 3 and loader.stats().pinned_bytes == 3 * 1024


def test_a_walk_over_a_batch_ends_soon_whatever_its_objects_refer_to(monkeypatch):
    monkeypatch.setattr(Watched, "looks", 0)
    nodes = [type("Node", (), {})() for _ in range(20)]
    for node in nodes:
        node.neighbours, node.x = Watched(nodes), torch.ones(1)
    assert len(batches.arrays_in(nodes)) == Watched.looks == 20
    nodes[0].rows, nodes[0].owner = [Watched() for _ in range(100_000)], Holder(1, None, table=np.ones(9))
    assert all(len(array) == 1 for array in batches.arrays_in(nodes)) and Watched.looks < 5000


class Boxed:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return Boxed, (self.tensor,)


class OnDevice(IterableDataset):
    def __iter__(self):
        for number in range(20):
            tensors = [torch.empty(size, device="meta") for size in (1, 100_000)]
            yield {"id": number, "x": tensors, "boxed": Boxed(tensors[0])}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_device = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.on_device += [operation for tensor in args if isinstance(tensor, torch.Tensor) and tensor.is_meta]
        return operation(*args, **(kwargs or {}))


def test_a_streams_tensors_on_a_device_are_never_read_and_it_still_resumes():
    first, second = (flatload.DataLoader(OnDevice(), None, collate_fn=dict) for _ in range(2))
    with Operations() as operations:
        next(running := iter(first)), next(running)
        state = first.state_dict()
    with pytest.warns(flatload.FlatloadWarning, match="read again and dropped"):
        second.load_state_dict(state)
    assert not operations.on_device and next(iter(second))["id"] == 2


def first_weights_device(dataset, index):
    return dataset.weights[0].device.type, dataset.weights[0] is dataset.weights[1]


@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize("auto_share", [True, False])
def test_a_tensor_on_a_device_is_pickled_once_for_each_process_that_opens_it(monkeypatch, auto_share):
    reducers, pickled = multiprocessing.reduction.ForkingPickler._extra_reducers, []
    reduce = reducers[torch.Tensor]
    monkeypatch.setitem(reducers, torch.Tensor, lambda tensor: pickled.append(tensor) or reduce(tensor))
    dataset = Holder(40, first_weights_device, weights=[torch.empty(3, device="meta")] * 2)
    loader = flatload.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="forkserver", auto_share=auto_share
    )
    running = iter(loader)
    assert next(running) == ["meta", True] and len(pickled) == 2
    running._workers[0].kill()
    assert len(list(running)) == 39 and len(pickled) == 3


class SeedsEachCopy(Computed):
    def __init__(self):
        super().__init__(6, None)
        self.seeds, self.table = np.random.SeedSequence(0), np.arange(50_000)

    def __getstate__(self):
        self.table[0] += self.seeds.n_children_spawned == 2
        return {**vars(self), "rng": np.random.default_rng(self.seeds.spawn(1)[0]), "table": self.table.copy()}

    def __deepcopy__(self, memo):
        return SeedsEachCopy()

    def __getitem__(self, index):
        return self.rng.random(), self.table[:2]


def test_a_dataset_that_pickles_itself_differently_for_each_worker():
    same_as_torch(SeedsEachCopy(), num_workers=3, multiprocessing_context="forkserver")


class DrawsATensor(Computed):
    def __getstate__(self):
        return {**vars(self), "seed": torch.randint(1 << 30, ())}

    def __getitem__(self, index):
        return int(self.seed)


def test_also_if_only_a_tensor_differs():
    loader = flatload.DataLoader(DrawsATensor(2, None), None, num_workers=2, multiprocessing_context="forkserver")
    assert len(set(loader)) == 2


def leaking_on_device(dataset, index):
    dataset.leak.append(np.ones(1 << 20))
    return os.getpid(), torch.empty(1, device="meta")


@pytest.mark.parametrize("seeding", ["worker", "sample"])
def test_a_worker_that_has_sent_tensors_on_a_device_is_not_recycled(seeding):
    dataset = Holder(24, leaking_on_device, leak=[])
    loader = flatload.DataLoader(dataset, None, num_workers=1, memory_budget="100MiB", seeding=seeding)
    with pytest.warns(
        flatload.FlatloadWarning, match="can't be replaced, because its batches hold tensors on a device"
    ):
        assert len({pid for pid, _ in loader}) == 1


def test_nor_is_it_replaced_if_it_dies():
    running = iter(flatload.DataLoader(Holder(24, leaking_on_device, leak=[]), None, num_workers=1))
    os.kill(next(running)[0], signal.SIGKILL)
    with pytest.raises(flatload.WorkerCrashError, match="tensors on a device"):
        list(running)
