"""Diagnosing growth that no heap snapshot accounts for, and guessing its cause."""

from collections.abc import Iterable, Iterator

from flatload.doctor.diagnosis.fixes import loading
from flatload.doctor.diagnosis.fixes import native as fixes
from flatload.doctor.diagnosis.fixes.text import join
from flatload.doctor.diagnosis.holders import main_holders, names
from flatload.doctor.diagnosis.trend import trend
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import MemoryHolder, ProcessRecord
from flatload.doctor.report import Cause, Finding
from flatload.memory.sizes import format_size

_BYTES_PER_BLOCK = 80
# Those best known for caching or leaking come first.
_SUSPECTS = {
    "h5py": "HDF5",
    "libhdf5": "HDF5",
    "netCDF4": "netCDF",
    "libnetcdf": "netCDF",
    "decord": "decord",
    "av": "FFmpeg",
    "libavcodec": "FFmpeg",
    "rasterio": "GDAL",
    "libgdal": "GDAL",
    "cv2": "OpenCV",
    "tokenizers": "tokenizers",
    "pyarrow": "Arrow",
}
_EVERYWHERE = frozenset({"torch", "numpy", "psutil", "nvidia", "triton", "cuda", "markupsafe", "libcuda"})


def _library(libraries: Iterable[str]) -> str:
    others = [library for library in libraries if library not in _EVERYWHERE]
    known = [name for library, name in _SUSPECTS.items() if library in others]
    return known[0] if known else " or ".join(others[:3]) or "torch or a C extension"


def idle_gain(process: ProcessRecord) -> float:
    """Return the rise in memory that has been freed but that the C allocator still holds."""
    return trend([(snapshot.time, snapshot.idle_heap) for snapshot in process.snapshots]).rise


def _who(process: ProcessRecord, workers: int) -> str:
    if process.role == "trainer":
        return process.title
    return f"{workers} workers, such as process {process.pid}" if workers > 1 else f"process {process.pid}"


def _readers(view: RecordView, process: ProcessRecord) -> list[MemoryHolder]:
    """Return what holds the open files of libraries that cache, in the latest snapshot that has any."""
    iterator = view.record.iterator_of(process)
    inherited = [iterator.holdings] if iterator and iterator.holdings else []
    for holdings in (*(snapshot.holdings for snapshot in reversed(process.snapshots)), *inherited):
        if found := main_holders(holdings, lambda holder: holder.readers, least=1):
            return found
    return []


def reader_caches(
    view: RecordView, process: ProcessRecord, size: float, *, workers: int, growing: bool
) -> Finding | None:
    """Blame native growth on the caches of open HDF5 files, slides or rasters, if the process holds any."""
    if not (holders := _readers(view, process)):
        return None
    library, count = fixes.LIBRARIES[holders[0].reader], sum(holder.readers for holder in holders)
    evidence = (
        f"Anonymous memory rose by {format_size(size)} in {_who(process, workers)}, and no Python object accounts for "
        f"it. It holds about {count:,} open {library.files}, and {library.cache}."
    )
    recycle = loading.recycle(view, workers, view.record.iterator_of(process), opening="Or use") if workers else ""
    culprit = f"{names(holders)}, whose open {library.files} have caches that {library.setting} bounds"
    return Finding(
        "native-growth", culprit, int(size), join(fixes.reader_caches(view, holders), recycle), evidence, growing
    )


def unexplained(
    view: RecordView, key: int, process: ProcessRecord, size: float, *, workers: int = 0
) -> Iterator[Finding]:
    """Yield a finding for unexplained growth. `size` is that of one process, or of `workers` workers together."""
    each = size / max(workers, 1)
    who = _who(process, workers)
    rose = f"Anonymous memory rose by {format_size(size)}"
    recycle = loading.recycle(view, workers, view.record.iterator_of(process)) if workers else ""

    code = trend(view.series(key, lambda usage: usage.code))
    if code.steady and code.rise >= MIB:
        evidence = f"{rose}, along with {format_size(code.rise)} of machine code that was generated as it ran."
        culprit = f"{who}, probably oneDNN's cache of kernels (a guess)"
        yield Finding("native-growth", culprit, int(size), fixes.kernel_cache(), evidence, True, True)
        return

    blocks = trend([(snapshot.time, snapshot.blocks) for snapshot in process.snapshots]).rise
    if not view.record.probed or process.role == "other" or blocks * _BYTES_PER_BLOCK >= each / 2:
        if blocks:
            evidence = f"{rose}, with {blocks:,.0f} more Python objects, which no inspected variable leads to."
        else:
            evidence = f"{rose}. From outside, Python's objects and native memory look alike."
        fix = join(recycle or fixes.profile(view), "" if view.record.probed else loading.LOOK_INSIDE)
        cause: Cause = "worker-growth" if workers else "main-growth"
        yield Finding(cause, f"something in {who}", int(size), fix, evidence, True, True)
        return

    if finding := reader_caches(view, process, size, workers=workers, growing=True):
        yield finding
        return

    evidence = f"{rose}, and no inspected Python object accounts for it."
    if (idle := idle_gain(process)) >= each / 2:
        # Any job that allocates large tensors fragments its heap for a while.
        if size < max(2 * view.least_waste, view.peak / 4):
            return
        evidence += f" The allocator holds {format_size(idle)} more that has been freed."
        suspect, fix = "fragmentation in the allocator", fixes.fragmentation()
    else:
        suspect, fix = _library(process.libraries), recycle or fixes.profile(view)
    yield Finding("native-growth", f"{who}, probably {suspect} (a guess)", int(size), fix, evidence, True, True)
