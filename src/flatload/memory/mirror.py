"""A floor under the memory of forked workers: they give back the pages that they copied but didn't change.

Reading an object writes its reference count, which copies its page. After the read the count is what it was, so most
copies equal their originals again, but the kernel doesn't merge them. Here workers map the parts of the heap that they
all read onto one *mirror*, and drop the equal pages between batches. `_give_back.c` does that, and this module decides
where it pays: the mirror is one more copy of the heap, and each page that was dropped is copied again at its next read.

The workers keep accounts in shared memory, and the mirror grows only a little beyond what they have saved by it. If it
can't pay, as when the dataset writes to its records or the workers' threads can't be parked, it is *retired*: nobody
drops a page again, and each page of the mirror is freed once all who mapped it have their own copies.
"""

import contextlib
import mmap
import os
import re
import time
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from flatload._lifetime import WeakKeys
from flatload._signals import ordinary, suppress
from flatload.memory.pages import Demand
from flatload.memory.segment import FileDescriptor, Segment
from flatload.memory.usage import kernel_fields, kernel_text

try:
    import fcntl
    import resource

    from flatload.memory import _give_back

    AVAILABLE = mmap.PAGESIZE == 4096
except ImportError:  # The extension wasn't built.
    AVAILABLE = False

_CHUNK_PAGES = 64
_CHUNK = _CHUNK_PAGES * mmap.PAGESIZE
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:cpython:pymalloc\])?$", re.MULTILINE)
LEAST_WORKERS = 3
LEAST_SAVING = 256 << 20
_LEAST_CREDIT, _MOST_CREDIT = 0.01, 0.025
"""How far the mirror may outgrow its savings, as a share of the memory that there would be without it."""
_MOST_GROWTH = 4
"""How far ahead the copies so far are trusted as a forecast."""
_WARM_UP_PAGES = 3072  # Any worker copies about this many by running its code for the first time.
_PAGES_PER_PASS = 512
_BATCHES_OF_GRACE = 16
_BITS = np.array([byte.bit_count() for byte in range(256)], np.uint8)

# A chunk's writer always finds it equal to its own pages, even if it had changed them. So a second worker confirms it.
EMPTY, CLAIMED, WRITTEN, CONFIRMED = range(4)

Bitmaps = npt.NDArray[np.uint64]
Counts = npt.NDArray[np.int64]


def is_possible(workers: int) -> bool:
    return AVAILABLE and workers >= LEAST_WORKERS and os.access("/proc/self/pagemap", os.R_OK)


def _count(bitmaps: Bitmaps) -> Counts:
    return np.asarray(_BITS[bitmaps[..., None].view(np.uint8)].sum(-1, np.int64))


def _total(bitmaps: Bitmaps) -> int:
    return int.from_bytes(bitmaps.tobytes()).bit_count()


def worth_mirroring(copied: Bitmaps, growth: float) -> npt.NDArray[np.intp]:
    """The chunks that the workers would otherwise copy several times over, the most copied first.

    Args:
        copied: For each worker and chunk, a bit for each page that the worker has copied.
        growth: How many times more samples the workers are expected to read in all than they have so far.
    """
    union = _count(np.bitwise_or.reduce(copied))
    dense = np.flatnonzero(len(copied) * union >= 1.5 * _CHUNK_PAGES)
    copies = _count(copied[:, dense]).sum(0) / _CHUNK_PAGES
    order = np.argsort(-copies, kind="stable")
    return np.asarray(dense[order[copies[order] >= 2 / growth]])


class HeapMirror:
    """What one group of workers shares. Make it just before they are forked, and a `PageReturner` in each."""

    def __init__(self, demand: Demand) -> None:
        self.demand, workers = demand, demand.workers
        spans = (
            (int(start, 16), int(stop, 16)) for start, stop in _ANONYMOUS.findall(kernel_text(os.getpid(), "maps"))
        )
        ram = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE  # A larger mapping is a reservation, and no heap.
        runs = (np.arange(-(-start // _CHUNK), stop // _CHUNK) for start, stop in spans if stop - start < ram)
        self.chunks = (np.concatenate(list(runs)) * _CHUNK).astype(np.uint64)
        """The addresses of the chunks that the workers inherit."""
        self.inherited_pages = kernel_fields(os.getpid(), "status").get("RssAnon", 0) // mmap.PAGESIZE
        self.file = Segment.create("mirror", int(self.chunks[-1]) + _CHUNK)

        count = len(self.chunks)
        ends = np.cumsum([8 * 3 * workers, 8 * count * workers, 8 * count * workers, 8 * count, count, 1, 1])
        table = Segment.create("copies", int(ends[-1])).map().array()
        accounts, copied, needed, freed, self.states, self.retired, self.forked = np.split(table, ends[:-1])
        self.accounts: Counts = accounts.view(np.int64).reshape(workers, 3)
        """For each worker, in pages: what it wrote to the mirror, what it would hold there without it, and saves."""
        self.copied: Bitmaps = copied.view(np.uint64).reshape(workers, count)
        """The pages that each worker has ever copied."""
        self.needed: Bitmaps = needed.view(np.uint64).reshape(workers, count)
        """The mirror's pages that each worker may still read."""
        self.freed: Bitmaps = freed.view(np.uint64)
        _mirrors.add(self)

    @classmethod
    def if_useful(cls, demand: Demand) -> "HeapMirror | None":
        if is_possible(demand.workers):
            with suppress(OSError):  # A limit on file sizes refuses even a sparse one.
                return cls(demand)
        return None

    def lock(self, byte: int) -> bool:
        """Try to take a lock that ends with this process. Byte 0 is the turn, and each other byte guards a row."""
        try:
            fcntl.lockf(self.file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except ordinary(OSError):
            return False
        return True

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Give whether this worker got the turn. It is held only briefly, but its holder may have been stopped."""
        deadline = time.monotonic() + 0.02
        while not (has_turn := self.lock(0)) and time.monotonic() < deadline:
            time.sleep(0.001)
        try:
            yield has_turn
        finally:
            fcntl.lockf(self.file.fd, fcntl.LOCK_UN, 1, 0)


_mirrors = WeakKeys[None]()


def close_inherited(own: HeapMirror | None) -> None:
    """In a forked child: let go of other loaders' mirrors, which it would keep alive after their workers had ended."""
    for mirror in _mirrors:
        if mirror is not own:
            mirror.file.close()


class PageReturner:
    """One worker's use of the mirror. It works only after page faults, so a worker that copies nothing pays nothing.

    Most passes only drop pages. A *review* also looks at the whole heap, maps more of it, and updates the accounts.
    """

    def __init__(self, mirror: HeapMirror, worker: int) -> None:
        self._mirror, self._worker = mirror, worker
        self._pagemap = FileDescriptor(os.open("/proc/self/pagemap", os.O_RDONLY))
        self._bitmaps: Bitmaps = np.zeros((3, len(mirror.chunks)), np.uint64)
        self._copied, self._given, self._mapped = self._bitmaps
        self._nothing = np.zeros(len(mirror.chunks), bool)
        self._copies_to_retry = np.zeros(len(mirror.chunks), np.uint8)
        """A chunk that this worker didn't map is tried again once it has copied this many of its pages."""
        self._has_row = self._has_joined = False
        self._samples = self._quiet_passes = self._doubts = self._failures = 0
        self._seen_size = self._size_in_doubt = self._most_copies = self._held = self._forced = 0
        self._next_attempt = 0.0
        # A pass reads an entry for each page of the heap, so a larger heap waits for more copies.
        self._least_pages = self._faults_per_pass = max(_PAGES_PER_PASS, len(mirror.chunks) // 4)
        self._last_pass = _faults()

    def end_batch(self, samples: int) -> None:
        self._samples += samples
        faults = _faults() - self._last_pass
        if not self._has_row and self._is_too_early(faults):
            return
        is_called_for = self._accounts_call_for_a_review()
        if not (is_called_for or faults >= self._faults_per_pass) or not self._take_row():
            return
        self._quiet_passes += 1
        is_due = is_called_for or self._quiet_passes < 4 or self._quiet_passes % 8 == 0
        if self._mirror.retired[0]:
            self._leave()
        elif is_due or not self._mapped.any() or not self._give_back(self._nothing):
            self._review()
        self._mirror.copied[self._worker] |= self._copied
        copies = _total(self._copied)
        news, self._held = copies - self._held, copies - _total(self._given)
        # Many faults may be for new memory. While nothing is given back, it is enough to see the copies grow by steps.
        pages = self._least_pages if self._mapped.any() else max(self._least_pages, copies // 5)
        self._faults_per_pass = pages * min(max(faults // max(news, 1), 1), 64)
        self._last_pass = _faults()

    def _growth(self) -> float:
        """Later epochs may read nothing new, so for their sake only what pays at once is mirrored."""
        workers, samples, persistent = self._mirror.demand
        return min(max(samples / workers / max(self._samples, 1), 2 if persistent else 1), _MOST_GROWTH)

    def _is_too_early(self, faults: int) -> bool:
        """Whether there is no mirror, and no promise of one. A first pass copies pages too, those of its own code."""
        promised = (faults - _WARM_UP_PAGES) * mmap.PAGESIZE * self._mirror.demand.workers * self._growth()
        return promised < LEAST_SAVING and not any(self._mirror.accounts.tobytes())

    def _accounts_call_for_a_review(self) -> bool:
        """Whether the mirror has grown, or its savings are in doubt. If the doubt lasts, retire it."""
        mirror = self._mirror
        size, copies, saved = mirror.accounts.sum(0).tolist()
        if not size:
            return False
        if mirror.retired[0]:
            was_active, self._seen_size = self._seen_size > 0, 0
            return was_active
        has_grown, self._seen_size = size != self._seen_size, size
        # Early on there are few copies to save, so the question is whether that share of all to come would pay.
        is_doubtful = saved * self._most_copies < size * copies
        if is_doubtful and size < 1.25 * self._size_in_doubt:  # What was just added has had no time to save anything.
            self._doubts += 1
        else:
            self._doubts, self._size_in_doubt = 0, size
        if self._doubts > _BATCHES_OF_GRACE:
            mirror.retired[0] = True
        return bool(has_grown or self._doubts % 4 == 1)

    def _take_row(self) -> bool:
        """A replacement takes over its row only once the worker before it has gone."""
        mirror, row = self._mirror, self._worker
        if not self._has_row and mirror.lock(1 + row):
            self._has_row = True
            mirror.copied[row] = mirror.needed[row] = mirror.accounts[row, 1:] = 0
        return self._has_row

    def _look(self) -> None:
        _give_back.look(self._pagemap.fd, self._mirror.chunks, self._copied)
        self._given[:] = 0
        self._mirror.copied[self._worker] |= self._copied

    def _review(self) -> None:
        mirror, ever, was_mapped = self._mirror, self._mirror.copied[self._worker], self._mapped.copy()
        self._look()
        if time.monotonic() >= self._next_attempt:
            self._map_more()
        # A page that is copied again before each pass is no saving, and newly mapped ones will fare like the rest.
        spared = ever & self._mapped & (~self._copied | self._given)
        lasting = _total(spared & was_mapped & ~self._given) / max(_total(spared & was_mapped), 1)
        saved = int(lasting * _total(spared[mirror.states == CONFIRMED])) - self._forced
        written = mirror.states >= WRITTEN
        mirror.accounts[self._worker, 1:] = _total(ever[written]), saved
        self._most_copies = len(mirror.copied) * _total(np.bitwise_or.reduce(mirror.copied)[written])

    def _map_more(self) -> None:
        """Map what others have written to the mirror, write more if the savings allow, and drop what can be."""
        mirror, copies = self._mirror, _count(self._copied)
        is_open = (self._mapped == 0) & (copies >= self._copies_to_retry)
        offered = is_open & (mirror.states >= WRITTEN)
        empty = np.flatnonzero(is_open & (mirror.states == EMPTY))
        wanted = empty[worth_mirroring(mirror.copied[:, empty], self._growth())]
        if not mirror.states.any() and len(wanted) * _CHUNK * (len(mirror.copied) - 1) < LEAST_SAVING:
            return
        if (claimed := self._claim(wanted)) is None:
            return
        offered[claimed] = True
        if offered.any():
            self._quiet_passes = 0
        if (offered.any() or self._mapped.any()) and self._give_back(offered):
            self._copies_to_retry[offered] = 2 * copies[offered] + 1
        unwritten = claimed[mirror.states[claimed] == CLAIMED]
        mirror.states[unwritten] = EMPTY
        mirror.accounts[self._worker, 0] += (len(claimed) - len(unwritten)) * _CHUNK_PAGES

    def _claim(self, wanted: npt.NDArray[np.intp]) -> npt.NDArray[np.intp] | None:
        """Claim as many chunks as the savings so far allow. None if this worker may map nothing now."""
        mirror = self._mirror
        unmirrored = mirror.inherited_pages + len(mirror.copied) * _total(mirror.copied[self._worker])
        with mirror.turn() as has_turn:
            if not has_turn or mirror.retired[0]:
                return None
            if not self._has_joined:
                _give_back.note_forks(mirror.forked)
                mirror.needed[self._worker], self._has_joined = ~np.uint64(0), True
            _, copies, saved = mirror.accounts.sum(0).tolist()
            credit = _LEAST_CREDIT + (_MOST_CREDIT - _LEAST_CREDIT) * max(saved, 0) / max(copies, 1)
            room = int(saved + credit * unmirrored) // _CHUNK_PAGES
            claimed = wanted[mirror.states[wanted] == EMPTY][: max(room - np.count_nonzero(mirror.states), 0)]
            mirror.states[claimed] = CLAIMED
            return np.asarray(claimed)

    def _give_back(self, offered: npt.NDArray[np.bool_]) -> bool:
        """Waiting for threads can take time, so each failure in a row puts off the next attempt for longer."""
        mirror, started = self._mirror, time.monotonic()
        if started < self._next_attempt:
            return False
        forced = _give_back.give_back(
            mirror.file.fd, self._pagemap.fd, mirror.chunks, offered, mirror.states, self._bitmaps
        )
        if forced < 0:
            self._next_attempt = started + (time.monotonic() - started) * min(4**self._failures, 256)
        self._failures, self._forced = (self._failures + 1 if forced < 0 else 0), self._forced + max(forced, 0)
        return forced >= 0

    def _leave(self) -> None:
        """Free the pages of a retired mirror that nobody needs."""
        mirror = self._mirror
        self._look()
        mirror.needed[self._worker] = self._mapped & ~self._copied
        with mirror.turn() as has_turn:
            unneeded = ~np.bitwise_or.reduce(mirror.needed) & ~mirror.freed
        unneeded[mirror.states == EMPTY] = 0
        if has_turn and not mirror.forked[0]:  # A worker's child may read any page, and doesn't say which.
            _give_back.free_pages(mirror.file.fd, mirror.chunks, unneeded)
            mirror.freed |= unneeded


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
