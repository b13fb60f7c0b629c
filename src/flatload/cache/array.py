"""`CachedArray`: a zarr or HDF5 array whose decoded chunks are cached for all workers."""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from flatload._errors import BadTypeError
from flatload._stable import public
from flatload.cache import selection
from flatload.cache.handle import Cache, MaxBytes
from flatload.cache.pool import CacheInfo
from flatload.cache.selection import Axis, Positions
from flatload.cache.sources import source_of
from flatload.cache.storage.space import Bytes, Copy

Array = npt.NDArray[Any]


class _DecodedChunk:
    """A chunk that has just been decoded. It is cached as its raw elements, in C order."""

    def __init__(self, elements: Array) -> None:
        self.elements = elements
        self.size = elements.nbytes

    def data(self) -> Bytes:
        return self.elements.reshape(-1).view(np.uint8)


@public
class CachedArray:
    """A read-only view of a zarr array or a chunked h5py dataset, with one cache of decoded chunks for all workers.

    Integers, slices, Ellipsis, lists of integers and field names are served from the cache, as copies that the caller
    may change. Any other index is passed to the wrapped array. Create it before the workers start.

    Args:
        zarr_or_h5py_array: The array to wrap. It stays available as `array`.
        max_bytes: The cache's limit: a number of bytes, a size such as "4GiB", or a share of memory such as "25%". All
            "auto" caches share one limit, which leaves a quarter of the memory free.

    Raises:
        TypeError: If the array is neither a zarr array nor an h5py dataset.
        ValueError: If the array has no chunks or irregular ones, or `max_bytes` is not a size of at least 64 KiB.

    Example:
        >>> import zarr
        >>> frames = flatload.CachedArray(zarr.ones((100, 3), chunks=(10, 3)), max_bytes="1MiB")
        >>> frames[42]  # Decodes rows 40 to 49, unless some process already has.
        array([1., 1., 1.])
    """

    def __init__(self, zarr_or_h5py_array: Any, *, max_bytes: MaxBytes = "auto") -> None:
        self._source = source_of(zarr_or_h5py_array)
        self.shape: tuple[int, ...] = tuple(zarr_or_h5py_array.shape)
        self.chunks: tuple[int, ...] = tuple(zarr_or_h5py_array.chunks)
        self.dtype: np.dtype[Any] = np.dtype(zarr_or_h5py_array.dtype)
        self._cache = Cache.for_user(max_bytes)
        # Strings and objects have no fixed size, so their chunks are pickled whole.
        self._is_flat = not self.dtype.hasobject and self.dtype.kind != "T"
        whole_rows = self.ndim and all(map(int.__ge__, self.chunks[1:], self.shape[1:]))
        self._row_bytes = prod(self.shape[1:]) * self.dtype.itemsize if whole_rows and self._is_flat else 0

    @property
    def array(self) -> Any:
        """The wrapped array."""
        return self._source.array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a CachedArray can't be viewed as a numpy array without a copy")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"CachedArray(shape={self.shape}, dtype={self.dtype}, chunks={self.chunks})"

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise BadTypeError("A CachedArray is read-only. Write to its `array`, and then call its cache_clear().")

    def __getitem__(self, index: Any) -> Any:
        if self._row_bytes and (rows := self._held_rows(index)) is not None:
            return rows if rows.ndim or self._source.boxes_scalars[type(index) is int] else rows[()]

        chosen = selection.parse(index, self.shape) if self.shape else None
        if chosen is None or not set(chosen.fields) <= set(self.dtype.names or ()):
            return self.array[index]
        lists = [axis for axis in chosen.axes if isinstance(axis, np.ndarray)]
        if len(lists) <= 1:
            result = self._read_box(chosen.axes, chosen.fields)
        elif self._source.pointwise and _are_points(chosen.axes):
            result = self._read_points(chosen.axes, chosen.fields)
        else:
            return self.array[index]
        return result if result.ndim or self._source.boxes_scalars[chosen.is_plain] else result[()]

    def _held_rows(self, index: Any) -> Array | None:
        """Fast path for a hit on consecutive rows of one chunk, where general indexing costs more than the copy."""
        if type(index) is int or isinstance(index, np.integer):
            first, count, shape = int(index), 1, self.shape[1:]
        elif type(index) is slice and index.step is None and selection.is_bounded(index):
            first, count = int(index.start), int(index.stop) - int(index.start)
            shape = (count, *self.shape[1:])
        else:
            return None
        number, row = divmod(first, self.chunks[0])
        if not 0 <= first < first + count <= self.shape[0] or row + count > self.chunks[0]:
            return None
        cache, size = self._cache, self._row_bytes
        found = cache.pool.read(cache.owner, cache.key((number,)), ((row * size,), count * size))
        return None if found is None else np.ndarray(shape, self.dtype, found)

    def _empty(self, shape: Sequence[int], fields: list[str]) -> Array:
        if len(fields) == 1:
            return np.empty(shape, self.dtype[fields[0]])
        return np.empty(shape, [(name, self.dtype[name]) for name in fields] if fields else self.dtype)

    def _read_box(self, axes: list[Axis], fields: list[str]) -> Array:
        result = self._empty([1 if isinstance(axis, int) else len(axis) for axis in axes], fields)
        for pieces in itertools.product(*map(selection.split, axes, self.chunks)):
            numbers, wanted, places = zip(*pieces, strict=True)
            result[places] = _pick(self._read_part(numbers, wanted), fields)
        return result.squeeze(tuple(position for position, axis in enumerate(axes) if isinstance(axis, int)))

    def _read_points(self, axes: list[Axis], fields: list[str]) -> Array:
        points = np.stack(np.broadcast_arrays(*axes), axis=1)
        numbers, within = np.divmod(points, self.chunks)
        result = self._empty([len(points)], fields)
        for _, places in selection.group(np.ravel_multi_index(tuple(numbers.T), self._grid())):
            rows, row_of = np.unique(within[places, 0], return_inverse=True)
            chunk = numbers[places[0]].tolist()
            block = self._read_part(chunk, (rows, *map(range, self._chunk_shape(chunk)[1:])))
            result[places] = _pick(block[(row_of, *within[places, 1:].T)], fields)
        return result

    def _grid(self) -> list[int]:
        return [-(-length // chunk) for length, chunk in zip(self.shape, self.chunks, strict=True)]

    def _chunk_shape(self, numbers: Sequence[int]) -> tuple[int, ...]:
        """Return a chunk's shape, which is smaller at the edges of the array."""
        sides = zip(numbers, self.chunks, self.shape, strict=True)
        return tuple([min(chunk, length - number * chunk) for number, chunk, length in sides])

    def _read_part(self, numbers: Sequence[int], wanted: tuple[range | Positions, ...]) -> Array:
        """Read the wanted positions along each axis of one chunk. At most one axis has a list of them."""
        cache, shape = self._cache, self._chunk_shape(numbers)
        flat = 0
        for number, count in zip(numbers, self._grid(), strict=True):
            flat = flat * count + number

        def decode() -> Array:
            corner = map(int.__mul__, numbers, self.chunks)
            box = tuple(slice(start, start + length) for start, length in zip(corner, shape, strict=True))
            return np.ascontiguousarray(self.array[box], self.dtype.base)

        if self._is_flat:
            key, cut = cache.key((flat,)), selection.cut(wanted, shape, self.dtype.itemsize)
            found: Copy | _DecodedChunk | None = cache.pool.read(cache.owner, key, (cut.starts, cut.length))
            if found is None:
                found = cache.pool.fill(cache.owner, key, lambda: _DecodedChunk(decode()), (cut.starts, cut.length))
            if not isinstance(found, _DecodedChunk):
                return np.ndarray(cut.shape, self.dtype, found)[cut.index]
            elements = found.elements
        else:
            elements = cache.fetch(cache.key((flat,)), decode)
        return elements[tuple(map(selection.as_index, wanted))]

    def cache_info(self) -> CacheInfo:
        """Return the cache's statistics, summed over all processes.

        Returns:
            A named tuple `(hits, misses, maxsize, currsize, nbytes)`. It counts chunks, and `maxsize` is in bytes.

        Example:
            >>> import zarr
            >>> frames = flatload.CachedArray(zarr.ones(100, chunks=10))
            >>> _ = frames[0], frames[1]
            >>> frames.cache_info()
            CacheInfo(hits=1, misses=1, maxsize=..., currsize=1, nbytes=80)
        """
        return self._cache.pool.info(self._cache.owner)

    def cache_clear(self) -> None:
        """Drop the cached chunks and reset the statistics, in all processes. Call it after writing to `array`.

        Example:
            >>> import zarr
            >>> frames = flatload.CachedArray(zarr.ones(100, chunks=10))
            >>> frames.array[0] = frames[0] + 1
            >>> frames.cache_clear()
            >>> float(frames[0])
            2.0
        """
        self._cache.pool.clear(self._cache.owner)


def _are_points(axes: list[Axis]) -> bool:
    lengths = {len(axis) for axis in axes if isinstance(axis, np.ndarray)}
    return len(lengths - {1}) <= 1 and not any(isinstance(axis, range) for axis in axes)


def _pick(records: Array, fields: list[str]) -> Array:
    return records[fields[0] if len(fields) == 1 else fields] if fields else records
