import ctypes
import platform
import resource

import pytest
import torch

import flatload
from flatload.memory.heap import FilledHoles

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

HOLES, SIZE = 2000, 100
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


@pytest.fixture
def holes():
    """Leaves free blocks in the heap, about one in each page."""
    blocks = [libc.malloc(size) for _ in range(HOLES) for size in (SIZE, 2000, 2000)]
    ordered = sorted(blocks[::3])
    for block in ordered:
        libc.free(block)
    yield
    for block in (*blocks[1::3], *blocks[2::3]):
        libc.free(block)


class Allocating:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(HOLES):
            libc.malloc(SIZE)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_a_workers_small_allocations_copy_few_pages(holes):
    (theirs,), (ours,) = (
        kind(Allocating(), None, num_workers=1, multiprocessing_context="fork")
        for kind in (torch.utils.data.DataLoader, flatload.DataLoader)
    )
    assert ours < theirs / 3


class Usage(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("allocated", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def allocated():
    libc.mallinfo2.restype = Usage
    return libc.mallinfo2().allocated


def test_the_holes_are_free_again_afterwards_and_only_once(holes):
    before, filled = allocated(), FilledHoles()
    taken = allocated() - before
    filled.close()
    filled.close()
    assert taken > HOLES * SIZE / 2 and abs(allocated() - before) < taken / 10
