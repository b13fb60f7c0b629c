"""Without a device, the accelerator's presence is simulated, and batches record their own pinning."""

import threading

import pytest
import torch
from support.datasets import Computed, image
from support.oracle import same_as_torch

import flatload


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_after_cuda_has_started():
    torch.zeros(1, device="cuda")
    loader = same_as_torch(Computed(40, image), batch_size=4, pin_memory=True, num_workers=2)
    assert all(pictures.is_pinned() and labels.is_pinned() for pictures, labels in loader)
