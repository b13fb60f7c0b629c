"""A pool's locks, which the kernel releases when their holder dies.

Each thread opens the pool's file for itself, and its locks belong to that open file. So threads exclude each other just
as processes do, and closing some other descriptor of the file releases nothing, as it would with `lockf`.

Hazards:
- A forked child shares its parent's open files, and would keep their locks alive after the parent's death. It closes
  them right after the fork or, if Ctrl-C interrupted that, before it takes a lock.
- KeyboardInterrupt can be raised wherever Python code starts or a C call returns. So a lock is taken inside its
  `try`, releasing one that isn't held is harmless, and the release is the first call that `finally` makes.
- A signal handler or a finalizer may use a cache while its thread is in the middle of using one. Callers check
  `is_busy` and bypass the cache.
"""

import errno
import functools
import itertools
import os
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from flatload.memory.segment import SUPPORTED, FileDescriptor, Segment

if SUPPORTED:
    import fcntl

T = TypeVar("T")

# The file offsets of the byte-range locks. The table's lock is a flock, which is independent of these.
_GATE = 0
_FIRST_THREAD = 2
_FIRST_KEY = 1 << 62
_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38  # conda's Python lacks these names.
_RANGE = struct.Struct("hhqqi4x")


class _ThreadState(threading.local):
    busy = False


_thread = _ThreadState()
_opening = threading.RLock()
_file_locks: "weakref.WeakSet[FileLocks]" = weakref.WeakSet()
_all_locks: "weakref.WeakSet[PoolLocks]" = weakref.WeakSet()
_locks_pid = os.getpid()


def is_busy() -> bool:
    """Whether this thread holds, or waits for, the lock on some pool's table."""
    return _thread.busy


def _byte(kind: int, position: int) -> bytes:
    return _RANGE.pack(kind, os.SEEK_SET, position, 1, 0)


class FileLocks(FileDescriptor):
    """One thread's locks on a pool, held through its own descriptor of the pool's file."""

    def __init__(self, fd: int, writer_waits: memoryview) -> None:
        self._writer_waits = writer_waits
        with _opening:  # A fork must not come between these two.
            super().__init__(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
            _file_locks.add(self)
        self.thread_number = next(filter(self._claim, itertools.count()))
        """A small number that no other living thread has in this pool."""

    def _claim(self, thread_number: int) -> bool:
        try:
            fcntl.fcntl(self.fd, _OFD_SETLK, _byte(fcntl.F_WRLCK, _FIRST_THREAD + thread_number))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def reading(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function under the table's shared lock."""
        try:
            _thread.busy = True
            if self._writer_waits[0]:  # Let the writer go first, or overlapping readers would starve it.
                self._holding(_GATE, self._note_writer, 0)
            fcntl.flock(self.fd, fcntl.LOCK_SH)
            return function(*args)
        finally:
            _thread.busy = False
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def writing(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function under the table's exclusive lock."""
        try:
            _thread.busy = True
            self._holding(_GATE, self._wait_for_readers)
            return function(*args)
        finally:
            _thread.busy = False
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def _note_writer(self, waits: int) -> None:
        self._writer_waits[0] = waits

    def _wait_for_readers(self) -> None:
        self._note_writer(1)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        self._note_writer(0)

    def alone(self, key: int, function: Callable[..., T], *args: Any) -> T:
        """Call a function under the exclusive lock of one key."""
        return self._holding(_FIRST_KEY + key % (_FIRST_KEY - 1), function, *args)

    def _holding(self, position: int, function: Callable[..., T], *args: Any) -> T:
        release = _byte(fcntl.F_UNLCK, position)
        try:
            fcntl.fcntl(self.fd, _OFD_SETLKW, _byte(fcntl.F_WRLCK, position))
            return function(*args)
        finally:
            if self.fd >= 0:  # It is closed if the function forked and this is the child.
                fcntl.fcntl(self.fd, _OFD_SETLK, release)


@functools.cache
def has_open_file_locks() -> bool:
    probe = Segment.create("probe")
    try:
        fcntl.fcntl(probe.fd, _OFD_GETLK, _byte(fcntl.F_WRLCK, 0))
    except OSError:
        return False
    return True


class ProcessFileLocks(FileLocks):
    """For kernels whose byte-range locks belong to whole processes, such as older gVisor's.

    A thread first excludes its own process's other threads. Closing any descriptor of the file releases these locks
    early. They guard no data, so at worst a value is computed twice or a hit goes uncounted.
    """

    def __init__(self, fd: int, writer_waits: memoryview, threads: "ThreadLocks") -> None:
        self._threads = threads
        super().__init__(fd, writer_waits)

    def _claim(self, thread_number: int) -> bool:
        with _opening:
            if thread_number in self._threads.numbered:
                return False
            try:
                fcntl.fcntl(self.fd, fcntl.F_SETLK, _byte(fcntl.F_WRLCK, _FIRST_THREAD + thread_number))
            except (BlockingIOError, PermissionError):
                return False
            self._threads.numbered[thread_number] = self
        return True

    def _holding(self, position: int, function: Callable[..., T], *args: Any) -> T:
        return self._threads.alone(position, lambda: self._holding_for_process(position, function, *args))

    def _holding_for_process(self, position: int, function: Callable[..., T], *args: Any) -> T:
        release = _byte(fcntl.F_UNLCK, position)
        try:
            try:
                fcntl.fcntl(self.fd, fcntl.F_SETLKW, _byte(fcntl.F_WRLCK, position))
            except OSError as error:
                # The kernel takes waiting threads for a deadlock of their processes.
                if error.errno not in (errno.EDEADLK, errno.ENOLCK):
                    raise
            return function(*args)
        finally:
            if self.fd >= 0:
                fcntl.fcntl(self.fd, fcntl.F_SETLK, release)


class ThreadLocks:
    """The interface of FileLocks for a pool that isn't shared. All the threads of a process use one instance."""

    thread_number = 0

    def __init__(self) -> None:
        self.numbered: weakref.WeakValueDictionary[int, ProcessFileLocks] = weakref.WeakValueDictionary()
        self._table = threading.Lock()
        self._keys: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()

    def writing(self, function: Callable[..., T], *args: Any) -> T:
        try:
            _thread.busy = True
            with self._table:
                return function(*args)
        finally:
            _thread.busy = False

    reading = writing

    def alone(self, key: int, function: Callable[..., T], *args: Any) -> T:
        with _opening:
            lock = self._keys.setdefault(key, threading.RLock())
        with lock:
            return function(*args)


class PoolLocks:
    def __init__(self, file: FileDescriptor | None, word: memoryview) -> None:
        """`word` is an int64 that all holders of the file share."""
        self._file, self._word = file, word
        self.forget()
        _all_locks.add(self)

    def forget(self) -> None:
        self._mine = threading.local()
        self._local = ThreadLocks()

    def for_thread(self) -> FileLocks | ThreadLocks:
        if _locks_pid != os.getpid():
            _drop_inherited_locks()
        try:
            locks: FileLocks | ThreadLocks = self._mine.locks
        except AttributeError:
            locks = self._mine.locks = self._make()
        return locks

    def _make(self) -> FileLocks | ThreadLocks:
        if self._file is None:
            return self._local
        if has_open_file_locks():
            return FileLocks(self._file.fd, self._word)
        return ProcessFileLocks(self._file.fd, self._word, self._local)


def _drop_inherited_locks() -> None:
    global _locks_pid
    with _opening:
        if _locks_pid == os.getpid():
            return
        _thread.busy = False
        for inherited in list(_file_locks):
            inherited.close()
        for locks in list(_all_locks):
            locks.forget()
        _locks_pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)
    os.register_at_fork(after_in_child=_drop_inherited_locks)
