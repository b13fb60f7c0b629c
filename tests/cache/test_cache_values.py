"""What goes into the cache comes out the same, and belongs to the caller."""

import collections
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_support import KIB, MIB, value_of
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from flatload import shared_cache

Pair = collections.namedtuple("Pair", "image label")


def miss_and_hit(value):
    cached = shared_cache("16MiB")(lambda: value)
    results = cached(), cached()
    assert cached.cache_info()[:2] == (1, 1)
    return results


@pytest.mark.parametrize(
    "value",
    [None, True, 2**80, -0.0, "", "é\ud800", b"", bytearray(b"ab"), Path("a"), Pair([1], {2: (3,)}), np.float16(2)],
    ids=ascii,
)
def test_plain_values_keep_their_types(value):
    for got in miss_and_hit(value):
        assert (type(got), repr(got)) == (type(value), repr(value))


@settings(max_examples=50, deadline=None)
@given(arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_of_any_dtype_and_layout(array):
    for view in [array, array.T, array[::-2]] if array.ndim else [array]:
        for got in miss_and_hit(view):
            assert (type(got), got.dtype, got.shape) == (np.ndarray, view.dtype, view.shape)
            assert got.tobytes() == view.tobytes()
            assert got.flags.writeable and got.flags.aligned


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.frombuffer(b"read only", np.uint8),
        lambda: np.broadcast_to(np.arange(3), (4, 3)),
        lambda: np.array([[1], "a", None], object),
        lambda: np.ma.masked_less(np.arange(4), 2),
    ],
)
def test_unusual_arrays(make):
    for got in miss_and_hit(make()):
        assert repr(got) == repr(make())
        assert got.flags.writeable


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda dtype=dtype: torch.arange(24).reshape(2, 3, 4).to(dtype)
            for dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.float64, torch.complex64)
        ),
        lambda: torch.tensor(1.5),
        lambda: torch.empty(0, 3),
        lambda: torch.arange(24.0).reshape(2, 3, 4)[1, ::2, 1:],
        lambda: torch.arange(3).expand(2, 3),
        lambda: torch.tensor([1 + 2j]).conj(),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.nn.Parameter(torch.ones(2)),
        lambda: torch.eye(3).to_sparse(),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_tensors(make):
    tensor = make()
    for got in miss_and_hit(tensor):
        assert (type(got), got.requires_grad) == (type(tensor), tensor.requires_grad)
        torch.testing.assert_close(got, tensor, rtol=0, atol=0)


def test_a_channels_last_image_stays_one():
    image = torch.arange(24).reshape(2, 4, 3).permute(2, 0, 1)
    for tensor, array in miss_and_hit((image, image.numpy())):
        assert (tensor.stride(), array.strides) == (image.stride(), image.numpy().strides)
        assert tensor.tolist() == array.tolist() == image.tolist()


def test_a_view_is_stored_without_the_storage_behind_it():
    table = torch.zeros(10_000, 100)
    cached = shared_cache("1MiB")(lambda: (table[5], table.numpy()[6]))
    cached()
    assert 800 < cached.cache_info().nbytes < 2 * KIB


def test_saving_a_cached_tensor_writes_only_that_tensor():
    for _, label in miss_and_hit((torch.zeros(MIB // 4), torch.tensor([7]))):
        assert len(pickle.dumps(label)) < KIB


def test_keeping_a_label_does_not_keep_the_image():
    cached = shared_cache("16MiB")(lambda: (np.zeros(MIB, np.uint8), np.array([7]), torch.tensor([7])))
    tracemalloc.start()
    try:
        labels = [cached()[1:] for _ in range(20)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [(int(array[0]), int(tensor)) for array, tensor in labels] == [(7, 7)] * 20
    assert held < MIB


def test_writing_to_a_result_changes_neither_the_cache_nor_the_source():
    source = {"array": np.zeros(4), "tensor": torch.zeros(4), "list": [0]}
    cached = shared_cache("1MiB")(lambda: source)
    for _ in range(3):
        got = cached()
        for value in got, source:
            assert (value["array"].sum(), value["tensor"].sum(), value["list"]) == (0, 0, [0])
        got["array"] += 1
        got["tensor"] += 1
        got["list"].append(1)


@pytest.mark.parametrize("size", [100, 200 * KIB])
def test_eviction_and_clearing_leave_held_values_alone(size):
    cached = shared_cache(64 * KIB + 4 * size)(lambda key: value_of(key, size))
    count = 20 + 64 * KIB // size
    held = [(cached(key), cached(key)) for key in range(count)]
    assert 0 < cached.cache_info().currsize < count
    cached.cache_clear()
    for key, results in enumerate(held):
        np.testing.assert_array_equal(results, [value_of(key, size)] * 2)


def test_a_value_that_cannot_be_pickled_is_explained():
    cached = shared_cache("1MiB")(lambda: {"lock": threading.Lock()})
    with pytest.raises(TypeError, match=r"A dict can't be cached.*lock.*Cache plain data"):
        cached()
