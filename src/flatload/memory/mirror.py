"""A floor under the memory of forked workers: they give back the pages that they copied but didn't change.

Reading an object writes its reference count, which copies its page. After the read the count is what it was, so most
copies equal their originals again, but the kernel doesn't merge them. Here workers map the parts of the heap that they
all read onto one *mirror*, and drop the equal pages between batches. `_give_back.c` does that, and this module decides
where it pays: the mirror is one more copy of the heap, and each page that was dropped is copied again at its next read.
"""

import math
import mmap
import os
import re

import numpy as np
import numpy.typing as npt

from flatload._lifetime import WeakKeys
from flatload._signals import suppress
from flatload.memory import pages
from flatload.memory.segment import FileDescriptor, Segment
from flatload.memory.usage import kernel_text

try:
    from flatload.memory import _give_back

    AVAILABLE = mmap.PAGESIZE == 4096
except ImportError:  # It was installed without a compiler.
    AVAILABLE = False

_CHUNK_PAGES = 64
_CHUNK = _CHUNK_PAGES * mmap.PAGESIZE
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:cpython:pymalloc\])?$", re.MULTILINE)
LEAST_WORKERS = 3
LEAST_SAVING = 256 << 20
_FAULTS_PER_PASS = 512
_NEIGHBOURS = np.ones(15)
_BITS = np.array([byte.bit_count() for byte in range(256)], np.uint8)

Bitmaps = npt.NDArray[np.uint64]


def is_possible(workers: int) -> bool:
    return AVAILABLE and workers >= LEAST_WORKERS and os.access("/proc/self/pagemap", os.R_OK)


def worth_mirroring(copied: Bitmaps, growth: float) -> tuple[npt.NDArray[np.bool_], bool]:
    """Which chunks the workers would otherwise copy several times over, and whether each mostly copies its own pages.

    Args:
        copied: For each worker and chunk, a bit for each page that the worker has copied.
        growth: How many times more samples the workers are expected to read in all than they have so far.
    """
    workers, touched = len(copied), np.flatnonzero(copied.any(0))
    wanted = np.zeros(copied.shape[1], bool)
    if len(touched) < len(_NEIGHBOURS):
        return wanted, False

    def share(bitmaps: Bitmaps) -> npt.NDArray[np.float64]:
        return np.asarray(_BITS[bitmaps[..., None].view(np.uint8)].sum(-1) / _CHUNK_PAGES)

    def smooth(values: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        return np.asarray(np.convolve(values, _NEIGHBOURS, "same") / len(_NEIGHBOURS))

    each = share(copied[:, touched])
    total, union = smooth(each.sum(0)), smooth(share(np.bitwise_or.reduce(copied[:, touched])))
    # Pages with many small objects are copied by several workers, about as often as chance would have it. A page with
    # one large object, or one that is read in order, goes to one worker alone, and a mirror of it saves nothing.
    by_chance = total - smooth(1 - (1 - each).prod(0))
    overlaps = total - union >= 0.6 * by_chance
    wanted[touched] = (workers * union >= 1.5) & overlaps & (total * growth >= 2)
    return wanted, bool(overlaps.mean() < 0.5)


class HeapMirror:
    """What one group of workers shares. Make it just before they are forked, and call `attach` in each."""

    def __init__(self, workers: int, expected_samples: int | None) -> None:
        spans = (
            (int(start, 16), int(stop, 16)) for start, stop in _ANONYMOUS.findall(kernel_text(os.getpid(), "maps"))
        )
        ram = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE  # A larger mapping is a reservation, and no heap.
        runs = (range(-(-start // _CHUNK), stop // _CHUNK) for start, stop in spans if stop - start < ram)
        self.runs = list(filter(None, runs))
        """The numbers of the chunks that the workers inherit."""
        self.chunks = np.concatenate([np.arange(run.start, run.stop, dtype=np.uint64) for run in self.runs]) * _CHUNK
        self.samples_each = math.inf if expected_samples is None else expected_samples / workers
        self.file = Segment.create("mirror", int(self.chunks[-1]) + _CHUNK)
        count = len(self.chunks)
        table = Segment.create("copies", count * (8 * workers + 1)).map().array()
        self.copied: Bitmaps = table[: 8 * workers * count].view(np.uint64).reshape(workers, count)
        self.states = table[8 * workers * count :]
        _mirrors.add(self)

    @classmethod
    def if_useful(cls, workers: int, expected_samples: int | None) -> "HeapMirror | None":
        if is_possible(workers):
            with suppress(OSError):  # A limit on file sizes refuses even a sparse one.
                return cls(workers, expected_samples)
        return None


_mirrors = WeakKeys[None]()


def close_inherited(own: HeapMirror | None) -> None:
    """In a forked child: let go of other loaders' mirrors, which it would keep alive after their workers had ended."""
    for mirror in _mirrors:
        if mirror is not own:
            mirror.file.close()


class PageReturner:
    """One worker's use of the mirror. It works only after page faults, so a worker that copies nothing pays nothing."""

    def __init__(self, mirror: HeapMirror, worker: int) -> None:
        self._mirror, self._own = mirror, mirror.copied[worker]
        self._own[:] = 0  # This worker may be a replacement.
        self._pagemap = FileDescriptor(os.open("/proc/self/pagemap", os.O_RDONLY))
        self._wanted = np.zeros(len(mirror.chunks), bool)
        self._samples = self._pages = 0
        # Both kinds of pass read an entry for each page of the heap, so a larger heap waits for more faults.
        self._least_faults = self._faults_per_look = max(_FAULTS_PER_PASS, len(mirror.chunks) // 8)
        self._last_look = self._last_pass = _faults()

    def end_batch(self, samples: int) -> None:
        self._samples += samples
        faults = _faults()
        if faults - self._last_pass < self._least_faults:
            return
        mirror = self._mirror
        if faults - self._last_look >= self._faults_per_look:
            self._look(faults - self._last_look)
        if self._wanted.any() or mirror.states.any():
            _give_back.give_back(mirror.file.fd, self._pagemap.fd, mirror.chunks, self._wanted, mirror.states)
        self._last_pass = _faults()

    def _look(self, faults: int) -> None:
        """Publish which pages this worker has copied, and decide afresh what to mirror."""
        mirror, position, copied = self._mirror, 0, 0
        for run in mirror.runs:
            for start in range(0, len(run), 256):
                part = run[start : start + 256]
                entries = os.pread(self._pagemap.fd, 8 * _CHUNK_PAGES * len(part), 8 * _CHUNK_PAGES * part.start)
                is_copy = pages.are_copies(np.frombuffer(entries, np.uint64))
                self._own[position : position + len(part)] = np.packbits(is_copy).view(np.uint64)
                position, copied = position + len(part), copied + int(is_copy.sum())
        wanted, are_apart = worth_mirroring(mirror.copied, mirror.samples_each / max(self._samples, 1))
        if mirror.states.any() or int(wanted.sum()) * _CHUNK * (len(mirror.copied) - 1) >= LEAST_SAVING:
            self._wanted = wanted
        # There is little to see if most faults are for new memory or mirrored pages, or the workers' copies are apart.
        copying = copied - self._pages > faults // 8
        later = min((4 if are_apart else 2) * max(self._faults_per_look, faults * are_apart), 64 * self._least_faults)
        self._faults_per_look = self._least_faults if copying and not are_apart else later
        self._pages, self._last_look = copied, _faults()


def _faults() -> int:
    import resource  # Only Unix has it, and the loader imports this module everywhere.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
