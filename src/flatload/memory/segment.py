"""Anonymous shared memory.

A `Segment` owns one memfd descriptor and a `SegmentMapping` owns one range of addresses. Either keeps the memory
alive, and the kernel frees it with the last of them in any process. Nothing is left behind, even after SIGKILL.

Mappings are made through libc because before Python 3.13 every `mmap.mmap` holds a descriptor of its own, and a
consumer may keep thousands of batches.
"""

import ctypes
import functools
import mmap
import os
import sys
from multiprocessing import reduction
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from flatload._lifetime import Resource, WeakKeys

D = TypeVar("D", bound="FileDescriptor")
SUPPORTED = sys.platform == "linux"

if SUPPORTED:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1


def libc_error(action: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"could not {action}: {os.strerror(code)}")


def use_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages in a range of private memory that is about to be filled. The kernel may decline."""
    if SUPPORTED:
        start = round_up(address)
        _libc.madvise(start, (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def round_up(size: int, multiple: int = mmap.PAGESIZE) -> int:
    return -(-size // multiple) * multiple


def array_interface(address: int, size: int) -> dict[str, Any]:
    """Return an `__array_interface__` that lets numpy view raw bytes. A view keeps the interface's owner alive."""
    return {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}


class SegmentMapping(Resource):
    """A segment mapped into this process. It is unmapped once this object and all arrays over it are gone."""

    def __init__(self, fd: int, size: int, flags: int, offset: int = 0) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == _MAP_FAILED:
            raise libc_error(f"map {size} bytes of shared memory")
        self._release_with(functools.partial(_libc.munmap, address, size))
        self.size = size
        self.address = address
        self.__array_interface__ = array_interface(address, size)

    def array(self) -> npt.NDArray[np.uint8]:
        return np.asarray(self)

    def discard(self, start: int = 0, stop: int | None = None) -> None:
        """Free the whole pages in a range, for every process. They read as zeros afterwards."""
        start = round_up(start)
        stop = round_up(self.size) if stop is None else stop - stop % mmap.PAGESIZE
        if stop > start:
            _libc.madvise(self.address + start, stop - start, mmap.MADV_REMOVE)

    def __reduce__(self) -> Any:
        raise TypeError("a mapping belongs to one process; send its segment instead")


class FileDescriptor(Resource):
    """Owns an open file. Multiprocessing sends it to another process as a handle; plain pickle refuses it."""

    fd = -1

    def __init__(self, fd: int) -> None:
        self.fd = fd
        if fd >= 0:
            self._release_with(functools.partial(os.close, fd), fd=-1)

    def detach(self) -> int:
        """Hand the descriptor over to another owner."""
        fd, self.fd, self._release = self.fd, -1, tuple
        return fd

    def close(self) -> None:
        self._release()

    def __reduce__(self) -> Any:
        raise TypeError("shared memory can be sent to a child process, but not saved")


class Segment(FileDescriptor):
    """A piece of anonymous shared memory: a memfd."""

    @classmethod
    def create(cls, purpose: str, size: int = 0) -> Self:
        """A new segment, whose pages take memory only once they are written."""
        # conda's Python is built without os.memfd_create.
        segment = cls(_libc.memfd_create(f"flatload-{purpose}".encode(), _MFD_CLOEXEC))
        if segment.fd < 0:
            raise libc_error("create shared memory")
        os.fchmod(segment.fd, 0o600)
        os.ftruncate(segment.fd, size)
        return segment

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def allocated(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    def write(self, data: bytes | bytearray | memoryview, offset: int) -> None:
        """Write at an offset, growing the segment if need be."""
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.fd, rest, offset)
            rest, offset = rest[written:], offset + written

    def map(self, *, private: bool = False) -> SegmentMapping:
        """Map all of it. Writes to a `private` mapping stay in this process."""
        mapping = SegmentMapping(self.fd, self.size, mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
        if private:
            # Keep the segment as long as the mapping, so that data in it can be sent on as a handle.
            private_mappings[mapping] = self
        return mapping


private_mappings = WeakKeys[Segment]()


def attach(kind: type[D], handle: Any) -> D:
    """Take over a descriptor that multiprocessing has sent."""
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return kind(fd)


def _as_handle(descriptor: FileDescriptor) -> tuple[Any, ...]:
    return attach, (type(descriptor), reduction.DupFd(descriptor.fd))


reduction.register(FileDescriptor, _as_handle)
reduction.register(Segment, _as_handle)
