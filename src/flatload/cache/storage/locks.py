"""A pool's locks, which the kernel releases when their holder dies.

Each thread opens the pool's file for itself, and its locks belong to that open file. So threads exclude each other just
as processes do, and closing some other descriptor of the file releases nothing, as it would with `lockf`.

The table's lock is a flock, but its two system calls would be the largest cost of a hit. So a thread that has held it
since the last write may read under a flag in shared memory instead:

    reader                                   writer
    raises its flag                          takes the flock, and counts a write
    barrier                                  barrier
    reads if the count is the one it knows,  waits until each flag is down, or its thread is dead
      or else takes the flock                barrier
    barrier, and lowers its flag             writes

Either the reader sees the new count or the writer sees the flag. What was written reaches a reader through the flock.

Hazards:
- A forked child shares its parent's open files, and would keep their locks alive after the parent's death. It closes
  them right after the fork or, if Ctrl-C interrupted that, before it takes a lock.
- KeyboardInterrupt can be raised wherever Python code starts or a C call returns. So a lock is taken inside its
  `try`, releasing one that isn't held is harmless, and the release is the first call that `finally` makes.
  Lowering a flag is no call.
- A signal handler or a finalizer may use a cache while its thread is in the middle of using one. Then `reading`
  returns None, and other callers check `is_busy` and bypass the cache.
"""

import errno
import functools
import itertools
import mmap
import os
import platform
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flatload._lifetime import WeakKeys, WeakValues
from flatload._signals import ordinary, suppress
from flatload.memory.segment import SUPPORTED, FileDescriptor, Segment

if SUPPORTED:
    import fcntl

R = TypeVar("R")
T = TypeVar("T")

# The file offsets of the byte-range locks. The table's lock is a flock, which is independent of these.
_GATE = 0
_FIRST_THREAD = 2
_FIRST_TOKEN = 1 << 61
_FIRST_KEY = 1 << 62
_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38  # conda's Python lacks these names.
_MADV_WIPEONFORK = 18
_RANGE = struct.Struct("hhqqi4x")

# The words that a pool's locks keep in shared memory. Threads beyond the last flag always take the flock.
_WRITER_WAITS, _WRITES = range(2)
_FIRST_FLAG, _FLAGS = 9, 256
LOCK_WORDS = _FIRST_FLAG + _FLAGS
_FLAG_STRIDE = 9  # Gives the first threads a cache line each. It is odd, so it reaches every flag.
_ALL_DOWN = bytes(8 * _FLAGS)
# On these processors, releasing a lock and then acquiring one orders all memory accesses. On POWER it doesn't.
_HAS_BARRIER = platform.machine() in ("x86_64", "aarch64")
# x86 completes earlier loads and stores before any store, so there a reader can skip its second barrier.
_STORES_OVERTAKE = platform.machine() != "x86_64"
_YIELDS_BEFORE_SLEEPING = 200


class _ThreadState:
    busy = False


def _byte_that_forks_clear() -> mmap.mmap | bytes:
    """Return a byte that is 1 until a fork, to spare each hit a `getpid`. Where the kernel can't do that, it is 0."""
    if SUPPORTED:
        with suppress(OSError):
            page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            page[0] = 1
            return page
    return bytes(1)


_threads = threading.local()
_opening = threading.RLock()
_thread_states = WeakKeys[None]()
_file_locks = WeakKeys[None]()
_all_locks = WeakKeys[None]()
_locks_pid = os.getpid()
_not_forked = _byte_that_forks_clear()


def _this_thread() -> _ThreadState:
    """Return a plain object, which is faster to use than a `threading.local` for those who keep it."""
    state: _ThreadState = vars(_threads).setdefault("state", _ThreadState())
    if state not in _thread_states:
        _thread_states.add(state)
    return state


def is_busy() -> bool:
    """Whether this thread holds, or waits for, the lock on some pool's table."""
    return _this_thread().busy


def is_any_busy() -> bool:
    """Whether any thread of this process does."""
    return any(state.busy for state in _thread_states)


def _byte(kind: int, position: int) -> bytes:
    return _RANGE.pack(kind, os.SEEK_SET, position, 1, 0)


class FileLocks(FileDescriptor):
    """One thread's locks on a pool, held through its own descriptor of the pool's file."""

    def __init__(self, fd: int, words: memoryview) -> None:
        self._thread = _this_thread()
        self._words = words[:]  # A view of its own, for `disown` to release.
        with _opening:  # A fork must not come between these two.
            super().__init__(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
            _file_locks.add(self)
        self.thread_number = next(filter(self._claim, itertools.count()))
        """A small number that no other living thread has in this pool."""
        self._flag = _FIRST_FLAG + self.thread_number * _FLAG_STRIDE % _FLAGS
        self._token = self._claim_token() if _HAS_BARRIER and self.thread_number < _FLAGS else None
        """What it raises as its flag: the position of a byte that stays locked while this thread lives."""
        self._known_writes: int | None = None
        self._fence = threading.Lock()
        self._fence.acquire()

    def _claim_token(self) -> int | None:
        # Thread numbers are reused, which would make a dead thread's flag look alive.
        token = _FIRST_TOKEN + int.from_bytes(os.urandom(8)) % _FIRST_TOKEN
        fcntl.fcntl(self.fd, _OFD_SETLK, _byte(fcntl.F_WRLCK, token))
        return token

    def _claim(self, thread_number: int) -> bool:
        try:
            fcntl.fcntl(self.fd, _OFD_SETLK, _byte(fcntl.F_WRLCK, _FIRST_THREAD + thread_number))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def disown(self) -> None:
        """In a forked child, make sure that nothing can release the parent's locks or lower its flag."""
        self._words.release()
        self.close()

    def _barrier(self) -> None:
        """Complete all earlier memory accesses before any later one."""
        try:
            self._fence.release()
        finally:
            self._fence.acquire()

    def reading(self, read: Callable[[int, R], T], request: R) -> T | None:
        """Return `read(thread_number, request)`, called while no thread is writing, or None if this thread is busy."""
        thread, words = self._thread, self._words
        if thread.busy:
            return None
        if self._token:
            try:
                thread.busy = True
                words[self._flag] = self._token
                self._barrier()
                if words[_WRITES] == self._known_writes:
                    return read(self.thread_number, request)
            finally:
                try:
                    if _STORES_OVERTAKE:
                        self._barrier()
                finally:
                    words[self._flag] = 0
                    thread.busy = False
        try:
            thread.busy = True
            if words[_WRITER_WAITS]:  # Let the writer go first, or overlapping readers would starve it.
                self._holding(_GATE, self._note_writer, 0)
            fcntl.flock(self.fd, fcntl.LOCK_SH)
            self._known_writes = words[_WRITES]
            return read(self.thread_number, request)
        finally:
            thread.busy = False
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def writing(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function while no other thread is reading or writing."""
        try:
            self._thread.busy = True
            self._holding(_GATE, self._wait_for_flock)
            self._known_writes = self._words[_WRITES] = self._words[_WRITES] + 1
            self._barrier()
            self._wait_for_flags()
            self._barrier()
            return function(*args)
        finally:
            self._thread.busy = False
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def _note_writer(self, waits: int) -> None:
        self._words[_WRITER_WAITS] = waits

    def _wait_for_flock(self) -> None:
        self._note_writer(1)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        self._note_writer(0)

    def _wait_for_flags(self) -> None:
        flags = self._words[_FIRST_FLAG:]
        snapshot = flags.tobytes()  # numpy refuses to search memory that changes meanwhile.
        if snapshot == _ALL_DOWN:
            return
        for flag in np.flatnonzero(np.frombuffer(snapshot, np.int64)).tolist():
            tries = itertools.count()
            while (token := flags[flag]) and self._is_locked(token):
                if next(tries) < _YIELDS_BEFORE_SLEEPING:
                    os.sched_yield()
                else:
                    time.sleep(0.001)
            flags[flag] = 0  # If another thread has just raised it, that thread will see the new count.

    def _is_locked(self, position: int) -> bool:
        kind: int = _RANGE.unpack(fcntl.fcntl(self.fd, _OFD_GETLK, _byte(fcntl.F_WRLCK, position)))[0]
        return kind != fcntl.F_UNLCK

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
    except ordinary(OSError):
        return False
    return True


class ProcessFileLocks(FileLocks):
    """For kernels whose byte-range locks belong to whole processes, such as older gVisor's.

    A thread first excludes its own process's other threads. Closing any descriptor of the file releases these locks
    early. They guard no data, so at worst a value is computed twice or a hit goes uncounted.
    """

    def __init__(self, fd: int, words: memoryview, threads: "ThreadLocks") -> None:
        self._threads = threads
        super().__init__(fd, words)

    def _claim_token(self) -> None:
        """Read under the flock alone, since these locks can't prove that a thread is dead."""

    def _claim(self, thread_number: int) -> bool:
        with _opening:
            if self._threads.numbered.get(thread_number):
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
            except ordinary(OSError) as error:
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
        self.numbered = WeakValues[int, ProcessFileLocks]()
        self._table = threading.Lock()
        self._keys: WeakValues[int, threading.RLock] = WeakValues()

    def writing(self, function: Callable[..., T], *args: Any) -> T:
        thread = _this_thread()
        try:
            thread.busy = True
            with self._table:
                return function(*args)
        finally:
            thread.busy = False

    def reading(self, read: Callable[[int, R], T], request: R) -> T | None:
        return None if is_busy() else self.writing(read, self.thread_number, request)

    def alone(self, key: int, function: Callable[..., T], *args: Any) -> T:
        with _opening:
            lock = self._keys.setdefault(key, threading.RLock())
        with lock:
            return function(*args)


class PoolLocks:
    def __init__(self, file: FileDescriptor | None, words: memoryview) -> None:
        """`words` are LOCK_WORDS int64s that all holders of the file share."""
        self._file, self._words = file, words
        self.forget()
        _all_locks.add(self)

    def forget(self) -> None:
        self._mine = threading.local()
        self._local = ThreadLocks()

    def for_thread(self) -> FileLocks | ThreadLocks:
        if not _not_forked[0] and _locks_pid != os.getpid():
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
            return FileLocks(self._file.fd, self._words)
        return ProcessFileLocks(self._file.fd, self._words, self._local)


def _drop_inherited_locks() -> None:
    global _locks_pid, _not_forked
    with _opening:
        if _locks_pid == os.getpid():
            return
        for state in _thread_states:
            state.busy = False
        for inherited in _file_locks:
            inherited.disown()
        for locks in _all_locks:
            locks.forget()
        _locks_pid, _not_forked = os.getpid(), _byte_that_forks_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)
    os.register_at_fork(after_in_child=_drop_inherited_locks)
