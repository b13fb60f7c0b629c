"""A very large, sparse range of bytes that takes memory only where it has been written.

Values are copied in and out with system calls rather than through a mapping. A new worker then pays no page faults and
no page tables for a cache of any size, and the cache doesn't show in its RSS.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from flatload._errors import FlatloadError
from flatload._signals import ordinary
from flatload.memory.segment import SUPPORTED, Segment, SegmentMapping, libc_error

PAGE = mmap.PAGESIZE
END = 1 << 62
Bytes = npt.NDArray[np.uint8]
Copy = bytes | Bytes
"""What a read returns. It belongs to the caller."""

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

if SUPPORTED:
    _fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    _fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


@functools.cache
def can_punch_holes() -> bool:
    probe = Segment.create("probe", PAGE)
    return not _fallocate(probe.fd, _PUNCH_HOLE, 0, PAGE)


class SharedSparseMemory:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.is_sparse = segment.size == END
        """If not, there is no `discard`, and the file is only as long as what has been written."""
        self.write = segment.write

    @classmethod
    def create(cls) -> Self:
        try:
            return cls(Segment.create("cache", END if can_punch_holes() else 0))
        except ordinary(OSError) as error:
            raise FlatloadError(
                f"The cache's shared memory could not be made: {error}. A cache needs a free file descriptor "
                f'(ulimit -n) and no limit on file sizes (ulimit -f). Caches left at max_bytes="auto" share one.'
            ) from error

    def read(self, into: Bytes, offset: int) -> None:
        buffers: Any = (into,)  # Arrays are typed as buffers only from Python 3.12.
        count = os.preadv(self.segment.fd, buffers, offset)
        if count < len(into):  # One call moves at most 2 GiB.
            self.read(into[count:], offset + count)

    def copy(self, offset: int, size: int) -> Copy:
        """Read into new memory. An array can be written to and viewed, but costs more to make than a small copy."""
        if size <= PAGE:
            return os.pread(self.segment.fd, size, offset)
        into = np.empty(size, np.uint8)
        self.read(into, offset)
        return into

    def words(self, offset: int, size: int) -> memoryview:
        """Map whole pages as shared int64s. Don't also `read` or `write` those pages."""
        if not self.segment.size:
            self.cut(offset + size)
        return SegmentMapping(self.segment.fd, size, mmap.MAP_SHARED, offset).array().data.cast("q")

    def cut(self, size: int) -> None:
        os.ftruncate(self.segment.fd, size)

    def discard(self, start: int, stop: int) -> None:
        """Free whole pages, for every process."""
        if stop > start and _fallocate(self.segment.fd, _PUNCH_HOLE, start, stop - start):
            raise libc_error("free shared memory")


class LocalSparseMemory:
    """The interface of SharedSparseMemory within one process, for systems without memfd."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._words: dict[int, memoryview] = {}

    def _pieces(self, data: memoryview, offset: int) -> Iterator[tuple[memoryview, memoryview]]:
        while data:
            start = offset % PAGE
            if offset - start not in self._pages:
                self._pages[offset - start] = bytearray(PAGE)
            page = memoryview(self._pages[offset - start])[start : start + len(data)]
            yield page, data[: len(page)]
            data, offset = data[len(page) :], offset + len(page)

    def read(self, into: Bytes, offset: int) -> None:
        for page, piece in self._pieces(into.data, offset):
            piece[:] = page

    def copy(self, offset: int, size: int) -> Bytes:
        into = np.empty(size, np.uint8)
        self.read(into, offset)
        return into

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        for page, piece in self._pieces(memoryview(data), offset):
            page[:] = piece

    def words(self, offset: int, size: int) -> memoryview:
        if offset not in self._words:
            self._words[offset] = memoryview(bytearray(size)).cast("q")
        return self._words[offset]

    def discard(self, start: int, stop: int) -> None:
        doomed = range(start, stop, PAGE)
        for held in (self._pages, self._words):
            for offset in doomed if len(doomed) < len(held) else [offset for offset in held if offset in doomed]:
                held.pop(offset, None)


SparseMemory = SharedSparseMemory | LocalSparseMemory
