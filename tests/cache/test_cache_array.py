"""`CachedArray` with workers, files and limits."""

import copy
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from cache_arrays import (
    ZARR_2,
    Frames,
    Rows,
    assert_same,
    create,
    driving_scene,
    needs_zarr_3,
    numbered,
    unchanged,
    zarr,
)
from cache_support import (
    KIB,
    LOADER_METHODS,
    MIB,
    allocated,
    finish,
    loader_class,
    note,
    noted,
    start,
    worker_options,
)

from flatload import CachedArray

DATA = numbered((100, 256), "<i4")


@pytest.fixture
def stored(tmp_path):
    array = create(tmp_path / "rows.zarr", DATA.shape, (16, 256), DATA.dtype)
    array[:] = DATA
    return array


@pytest.fixture
def h5_path(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("group/rows", data=DATA, chunks=(16, 256), compression="gzip")
        file["plain"] = DATA
    return tmp_path / "rows.h5"


@pytest.fixture(params=["zarr", "h5py"])
def array(request):
    if request.param == "zarr":
        yield request.getfixturevalue("stored")
    else:
        with pytest.importorskip("h5py").File(request.getfixturevalue("h5_path"), "r") as file:
            yield file["group/rows"]


def test_it_describes_itself_as_an_array(array):
    cached = CachedArray(array)
    for name in "shape", "dtype", "ndim", "size", "nbytes":
        assert getattr(cached, name) == getattr(DATA, name)
    assert (len(cached), cached.chunks) == (100, (16, 256))
    assert cached.array is array
    assert_same(np.asarray(cached), DATA)
    assert_same(np.stack(list(cached)), DATA)


@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_forked_workers_decode_each_chunk_once(array, loader, tmp_path, monkeypatch):
    read = type(array).__getitem__
    cached = CachedArray(array)
    monkeypatch.setattr(
        type(array), "__getitem__", lambda *args: note(tmp_path / "log", args[1][0].start) or read(*args)
    )
    batches = loader_class(loader)(Rows(cached), batch_size=8, shuffle=True, num_workers=3)
    for _ in range(2):
        rows = np.concatenate(list(batches))
        assert_same(rows[rows[:, 0].argsort()], DATA)
    assert noted(tmp_path / "log") == {str(first): 1 for first in range(0, 100, 16)}
    assert cached.cache_info()[:2] == (193, 7)


@pytest.mark.parametrize("method", LOADER_METHODS[1:])
@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_workers_that_are_not_forked_share_it(array, loader, method):
    cached = CachedArray(array)
    batches = loader_class(loader)(Rows(cached), batch_size=8, **worker_options(method))
    assert_same(np.concatenate(list(batches)), DATA)
    assert cached.cache_info()[:2] == (93, 7)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_what_a_child_decoded_is_a_hit_for_its_parent(array, method):
    cached = CachedArray(array, max_bytes="1MiB")
    finish(start(method, np.asarray, cached))
    assert_same(cached[...], DATA)
    assert cached.cache_info() == (7, 7, MIB, 7, DATA.nbytes)


def test_hits_need_no_store_and_a_clear_shows_what_it_holds_now(stored, tmp_path):
    cached = CachedArray(stored)
    cached[...]
    stored[:] = -DATA
    assert_same(cached[...], DATA)
    cached.cache_clear()
    assert_same(cached[...], -DATA)
    shutil.rmtree(tmp_path / "rows.zarr")
    assert_same(cached[5:90:7, 3], -DATA[5:90:7, 3])


@pytest.mark.parametrize("index", [5, (5, ...), slice(5, 7), [0, 1023], slice(None, None, 512), (9, 9)], ids=str)
def test_a_hit_copies_only_the_rows_asked_for(index):
    array = create(None, (1024, 1024), (1024, 1024), "<f4")
    cached = CachedArray(array)
    cached[index], cached[index]
    tracemalloc.start()
    try:
        cached[index]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 * KIB


@needs_zarr_3
def test_a_sharded_array_is_cached_by_inner_chunk():
    cached = CachedArray(create(None, (64, 256), (4, 256), "<i4", shards=(32, 256)))
    cached[0]
    assert cached.cache_info().nbytes == 4 * KIB


def test_writing_to_a_result_changes_nothing(array):
    cached = CachedArray(array)
    for index in 3, 3, slice(16, 32), slice(16, 32):
        assert_same(got := cached[index], DATA[index])
        got[...] = 0
    with pytest.raises(TypeError, match=r"read-only.*cache_clear"):
        cached[0] = 1


@pytest.mark.parametrize(("rows", "any_fit"), [(16, True), (100, False)])
def test_an_array_larger_than_the_limit(rows, any_fit):
    array = create(None, DATA.shape, (rows, 256), DATA.dtype)
    array[:] = DATA
    cached = CachedArray(array, max_bytes="64KiB")
    for index in np.random.default_rng(0).permutation(100):
        assert_same(cached[index], DATA[index])
        assert allocated(cached) <= 64 * KIB
    assert bool(cached.cache_info().hits) == any_fit


def test_two_arrays_in_one_pool_keep_apart(stored):
    ones = CachedArray(create(None, DATA.shape, (16, 256), DATA.dtype, fill_value=1))
    assert_same(CachedArray(stored)[...] + ones[...], DATA + 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_saved_copy_starts_empty(array, duplicate):
    cached = CachedArray(array, max_bytes="1MiB")
    cached[...]
    other = duplicate(cached)
    assert other.cache_info() == (0, 0, MIB, 0, 0)
    assert_same(other[...], DATA)
    assert cached.cache_info()[:2] == other.cache_info()[:2] == (0, 7)


def test_what_is_not_a_chunked_array_is_explained(h5_path):
    with pytest.raises(TypeError, match=r"not a ndarray.*needs no cache"):
        CachedArray(DATA)
    with pytest.raises(TypeError, match=r"not a Group.*Pick one of its arrays"):
        CachedArray(zarr.group())
    with pytest.importorskip("h5py").File(h5_path, "r+") as file:
        with pytest.raises(ValueError, match=r"/plain isn't chunked.*directly"):
            CachedArray(file["plain"])
        with pytest.raises(ValueError, match=r"open the file again.*\"r\""):
            pickle.dumps(CachedArray(file["group/rows"]))


@pytest.mark.skipif(ZARR_2 or "rectilinear_chunks" not in zarr.config.get("array"), reason="needs a newer zarr")
def test_chunks_of_several_shapes_are_refused():
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array({}, shape=(10,), chunks=[[3, 7]], dtype="i4")
        with pytest.raises(ValueError, match=r"chunks of one shape.*regular chunks"):
            CachedArray(array)


@pytest.mark.skipif(not ZARR_2, reason="only zarr 2 opens fields that have a shape")
@pytest.mark.parametrize("method", LOADER_METHODS)
@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_a_driving_scene_reads_the_same_through_workers(tmp_path, loader, method):
    arrays = driving_scene(tmp_path, frames=60, agents=5200, lights=800)
    cached = {name: CachedArray(array) for name, array in arrays.items()}
    samples = loader_class(loader)(Frames(cached), batch_size=None, collate_fn=unchanged, **worker_options(method))
    agents = 0
    for index, sample in enumerate(samples):
        for name, expected in Frames(arrays)[index].items():
            assert_same(sample[name], expected)
        agents += len(sample["agents"])
    assert agents == 5200
    assert {name: one.cache_info().misses for name, one in cached.items()} == {
        name: array.nchunks for name, array in arrays.items()
    }
