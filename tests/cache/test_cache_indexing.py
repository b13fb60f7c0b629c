"""`CachedArray` gives what the array itself gives, on a miss and on a hit."""

import itertools

import numpy as np
import pytest
from cache_arrays import ZARR_2, assert_same, create, needs_zarr_3, numbered, zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flatload import CachedArray

RECORD = [("id", "<i8"), ("yaw", "<f4"), ("tag", "S5")]
SHAPED_RECORD = [("id", "<u2"), ("centroid", "<f8", (2,)), ("rotation", "<f4", (2, 2))]
LAYOUTS = [
    ((23,), (5,)),
    ((11, 6), (4, 6)),
    ((9, 10), (4, 3)),
    ((7, 3), (2, 8)),
    ((5, 6, 7), (2, 4, 3)),
    ((0, 3), (2, 2)),
]


# Under numpy 1 this only warns, and zarr then drops the empty list from the index and reads everything.
pytestmark = pytest.mark.filterwarnings("error:The truth value of an empty array")


def fill(array):
    """The first chunks are never written, and read as the fill value."""
    first = min(array.chunks[0], array.shape[0])
    if first < array.shape[0]:
        array[first:] = numbered(array.shape, array.dtype)[first:]
    return array


def zarr_arrays():
    for (shape, chunks), dtype in zip(LAYOUTS, itertools.cycle(["<f4", "<i2", "<c16"])):
        yield fill(create(None, shape, chunks, dtype, fill_value=7))
    yield fill(create(None, (9, 10), (4, 3), ">i4", order="F", fill_value=-1))
    yield fill(create(None, (9, 4), (4, 4), "<f8", fill_value=np.nan))
    yield fill(create(None, (9,), (4,), "<M8[s]", order="C", fill_value=0))
    yield fill(create(None, (9,), (4,), "<U4", order="C", fill_value="none"))
    text = create(None, (5, 3), (2, 2), str)
    text[:] = numbered((5, 3), "U2")
    yield text


def record_arrays(make, dtypes):
    return [fill(make(shape, chunks, dtype)) for dtype in dtypes for shape, chunks in LAYOUTS[:3]]


@pytest.fixture(scope="module", params=["zarr", "zarr-records", pytest.param("sharded", marks=needs_zarr_3), "h5py"])
def arrays(request, tmp_path_factory):
    if request.param == "zarr":
        yield list(zarr_arrays())
    elif request.param == "zarr-records":
        yield record_arrays(lambda *layout: create(None, *layout), [RECORD, SHAPED_RECORD] if ZARR_2 else [RECORD])
    elif request.param == "sharded":
        yield [
            fill(create(None, shape, chunks, "<i4", shards=tuple(2 * side for side in chunks), fill_value=7))
            for shape, chunks in LAYOUTS
        ]
    else:
        with pytest.importorskip("h5py").File(tmp_path_factory.mktemp("h5") / "arrays.h5", "w") as file:

            def make(shape, chunks, dtype, **options):
                unlimited = (None,) * len(shape)
                return file.create_dataset(None, shape, dtype, chunks=chunks, maxshape=unlimited, **options)

            plain = [fill(make(*layout, ">i4", fillvalue=7, compression="gzip")) for layout in LAYOUTS]
            text = make((5, 3), (2, 2), pytest.importorskip("h5py").string_dtype())
            text[:] = numbered((5, 3), "S2")
            yield [*plain, text, *record_arrays(make, [RECORD, SHAPED_RECORD])]


def along(length):
    bound = st.none() | st.integers(-length - 2, length + 2)
    slices = st.builds(slice, bound, bound, st.none() | st.integers(1, 7))
    if not length:
        return slices | st.just([])
    inside = st.integers(-length, length - 1)
    lists = st.lists(inside, max_size=5) | st.sets(inside.map(lambda at: at % length), max_size=5).map(sorted)
    return st.one_of(inside, inside.map(np.int32), slices, slices, lists, lists.map(lambda at: np.array(at, int)))


@st.composite
def indices(draw, array):
    parts = [draw(along(length)) for length in array.shape]
    start = draw(st.integers(0, len(parts)))
    form = draw(st.sampled_from(["whole", "whole", "short", "ellipsis"]))
    if form == "short":
        del parts[start:]
    elif form == "ellipsis":
        parts[start : draw(st.integers(start, len(parts)))] = [...]
    if array.dtype.names:
        parts += draw(st.lists(st.sampled_from(array.dtype.names), max_size=2, unique=True))
    return parts[0] if len(parts) == 1 and draw(st.booleans()) else tuple(parts)


def by_numpy(array, index):
    """For an index that the array refuses, such as an unsorted list in h5py: each axis on its own."""
    given = index if isinstance(index, tuple) else (index,)
    fields = [part for part in given if isinstance(part, str)]
    parts = [part for part in given if not isinstance(part, str)]
    for position, part in enumerate(parts):
        if part is Ellipsis:
            parts[position : position + 1] = [slice(None)] * (array.ndim - len(parts) + 1)
            break
    result = array[...]
    if sum(isinstance(part, list | np.ndarray) for part in parts) > 1:
        result = result[tuple(parts)]
    else:
        for axis, part in reversed(list(enumerate(parts))):
            result = result[(*[slice(None)] * axis, part, ...)]
    return result[fields[0] if len(fields) == 1 else fields] if fields else result


def is_boxed_text(array, value):
    """Under numpy 1, zarr 3 puts one variable-length string in an array where it gives any other element bare."""
    return array.dtype == object and isinstance(value, np.ndarray) and value.dtype.kind == "U" and not value.ndim


def check_random_index(arrays, data):
    array = data.draw(st.sampled_from(arrays))
    index = data.draw(indices(array))
    cached = CachedArray(array, max_bytes="1MiB")
    try:
        expected = array[index]
    except Exception as refusal:
        try:
            got = cached[index]
        except type(refusal):
            return
        np.testing.assert_array_equal(got, by_numpy(array, index))
        return
    if ZARR_2 and array.dtype == SHAPED_RECORD and not expected.size:
        # zarr drops a field's own axes when it reads nothing.
        expected = expected.reshape(by_numpy(array, index).shape)
    got = cached[index]
    if not ZARR_2 and is_boxed_text(array, expected) and isinstance(got, str):
        expected = str(expected)
    assert_same(got, expected)
    cold = cached.cache_info()
    assert_same(cached[index], expected)
    assert cached.cache_info()[:2] == (cold.misses, cold.misses)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_random_indices(arrays, data):
    check_random_index(arrays, data)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_many_random_indices(arrays, data):
    check_random_index(arrays, data)


def test_every_kind_of_index_is_served_from_the_cache(arrays):
    for array in (array for array in arrays if array.size):
        cached = CachedArray(array, max_bytes="1MiB")
        assert_same(cached[...], array[...])
        names = array.dtype.names or ()
        for index in [
            0,
            -1,
            np.int64(3),
            slice(1, None, 2),
            (..., 0),
            [0, 2, 4],
            (),
            *names,
            *((1, one) for one in names),
        ]:
            before = cached.cache_info()
            got = cached[index]
            assert cached.cache_info().hits > before.hits and cached.cache_info().misses == before.misses
            np.testing.assert_array_equal(got, by_numpy(array, index))


@pytest.mark.parametrize(
    "index",
    [99, -99, (0, 0, 0, 0), [99], 1.5, "missing", slice(None, None, -1), slice(None, None, 0), (..., ...)],
    ids=str,
)
def test_a_bad_index_fails_as_it_does_on_the_array(arrays, index):
    with pytest.raises(Exception) as expected:
        arrays[1][index]
    with pytest.raises(expected.type):
        CachedArray(arrays[1], max_bytes="1MiB")[index]


def test_masks_and_points():
    array = fill(create(None, (9, 10), (4, 3), "<i4", fill_value=7))
    cached = CachedArray(array, max_bytes="1MiB")
    for index in [
        *([] if ZARR_2 else [array[...] > 50]),
        ([8, 0, 8], [9, 1, 9]),
        (np.array([[1, 5]]), np.array([[2], [7]])),
        ([1, 5], slice(2)),
    ]:
        for _ in range(2):
            assert_same(cached[index], array[index])


def test_every_run_of_rows():
    array = fill(create(None, (11, 2), (4, 2), "<i4", fill_value=7))
    cached, whole = CachedArray(array, max_bytes="1MiB"), array[...]
    for start, stop in itertools.product(range(-13, 14), repeat=2):
        assert_same(cached[start : np.int8(stop)], whole[start:stop])


def test_a_mask_along_the_only_axis_is_served_from_the_cache():
    array = fill(create(None, (9,), (4,), "<i4", fill_value=7))
    cached, mask = CachedArray(array, max_bytes="1MiB"), np.arange(9) % 2 == 0
    for _ in range(2):
        assert_same(cached[mask], array.oindex[mask])
    assert cached.cache_info()[:2] == (3, 3)


def test_rows_far_apart_in_a_large_chunk():
    array = create(None, (2, 70, 600), (2, 64, 600), "<i4")
    array[:] = numbered(array.shape, array.dtype)
    cached = CachedArray(array, max_bytes="4MiB")
    for index in [(1, slice(3, None, 20)), (0, [66, 40, 2, 40], slice(5, 9)), (..., 7), (1, 5, slice(None, None, 599))]:
        for _ in range(2):
            assert_same(cached[index], array[index])


def test_an_array_without_axes():
    array = zarr.array(np.float32(3))
    assert_same(CachedArray(array)[()], array[()])
