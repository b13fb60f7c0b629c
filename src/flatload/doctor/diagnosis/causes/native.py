"""Diagnosing growth that no heap snapshot accounts for."""

from collections.abc import Iterator

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.fixes import join, say
from flatload.doctor.diagnosis.holders import growers, main_holders, name, names
from flatload.doctor.diagnosis.trend import trend
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import HeapSnapshot, MemoryHolder, ProcessRecord
from flatload.doctor.report import Cause, Finding
from flatload.memory.sizes import format_size

_BYTES_PER_BLOCK = 80
_CACHE_BYTES = 16 * MIB
# For each library of readers: what it keeps open, the setting that bounds their caches, and a pattern for that.
_READERS = {
    "h5py": ("HDF5 files or datasets", "rdcc_nbytes", 'h5py.File(path, "r", rdcc_nbytes={each})'),
    "netCDF4": ("netCDF files or variables", "set_chunk_cache", "netCDF4.set_chunk_cache({each})"),
    "tables": ("PyTables files", "CHUNK_CACHE_SIZE", "tables.parameters.CHUNK_CACHE_SIZE = {each}"),
    "openslide": ("slides", "set_cache", "slide.set_cache(openslide.OpenSlideCache({each}))"),
    "cucim": ("slides", "CuImage.cache", 'cucim.CuImage.cache("per_process", memory_capacity=64)'),
    "rasterio": ("rasters", "GDAL_CACHEMAX", "export GDAL_CACHEMAX=64"),
}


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
        found = main_holders(holdings, lambda holder: holder.readers, least=1)
        if found := [holder for holder in found if holder.native.partition(".")[0] in _READERS]:
            return found
    return []


def reader_caches(
    view: RecordView, process: ProcessRecord, size: float, *, workers: int, growing: bool
) -> Finding | None:
    """Blame native growth on the caches of open HDF5 files, slides or rasters, if the process holds any."""
    if not (holders := _readers(view, process)):
        return None
    package, count = holders[0].native.partition(".")[0], sum(holder.readers for holder in holders)
    files, setting, pattern = _READERS[package]
    evidence = (
        f"Anonymous memory rose by {format_size(size)} in {_who(process, workers)}, and no Python object accounts for "
        f"it. It holds about {count:,} open {files}, and {package} caches what is read from them."
    )
    each = 1 << min(max(_CACHE_BYTES // count, 1 << 16), MIB).bit_length() - 1
    fix = say(f"Bound the caches with {setting}:", pattern.format(each=each))
    fix = join(fix, "Or keep fewer open, which also frees what each holds besides its cache." * (count > 32))
    fix = fixes.either(fix, fixes.recycle(view, workers, view.record.iterator_of(process)))
    culprit = f"{names(holders)}, whose open {files} have caches that {setting} bounds"
    return Finding("native-growth", culprit, int(size), fix, evidence, growing)


def counted(view: RecordView, process: ProcessRecord, size: float, *, workers: int) -> Finding | None:
    """Blame native growth on the objects whose number has grown with it, such as open figures or decoders."""
    iterator = view.record.iterator_of(process)
    inherited = [HeapSnapshot(iterator.time, 0, iterator.holdings or ())] if iterator and process.forked else []
    found = growers([*inherited, *process.snapshots], lambda h: h.natives, lambda t: t.rise >= 4 and not t.levelled)
    # Libraries keep small compiled objects in many registries, so only those that are known to be large count there.
    holders = [one.last for one in found if not one.last.library or one.last.readers or one.last.descriptors]
    if not holders:
        return None
    holder = max(holders, key=lambda holder: (holder.readers + holder.descriptors, holder.natives))
    is_figures = "Figure" in holder.native
    evidence = (
        f"Anonymous memory rose by {format_size(size)} in {_who(process, workers)}, as this came to hold about "
        f"{holder.length or holder.natives:,} {holder.native} objects, most of whose memory Python can't see."
    )
    cause: Cause = "native-growth" if not is_figures else "worker-growth" if workers else "main-growth"
    culprit = f"pyplot's open figures, in {name(holder)}" if is_figures and holder.library else name(holder)
    fix = fixes.either(fixes.close_some(view, holder), fixes.recycle(view, workers, view.record.iterator_of(process)))
    return Finding(cause, culprit, int(size), fix, evidence, True)


def unexplained(
    view: RecordView, key: int, process: ProcessRecord, size: float, *, workers: int = 0
) -> Iterator[Finding]:
    """Yield a finding for unexplained growth. `size` is that of one process, or of `workers` workers together."""
    each = size / max(workers, 1)
    who = _who(process, workers)
    rose = f"Anonymous memory rose by {format_size(size)}"
    fix = fixes.recycle(view, workers, view.record.iterator_of(process)) or fixes.profile(view)

    code = trend(view.series(key, lambda usage: usage.code))
    if code.steady and code.rise >= MIB:
        evidence = f"{rose}, along with {format_size(code.rise)} of machine code that was generated as it ran."
        culprit = f"{who}, probably oneDNN's cache of kernels (a guess)"
        fix = say(
            "oneDNN compiles and keeps a kernel for each input shape. Pad inputs to a few fixed sizes, or set this:",
            "export ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 LRU_CACHE_CAPACITY=1",
        )
        yield Finding("native-growth", culprit, int(size), fix, evidence, True, True)
        return

    cached = reader_caches(view, process, size, workers=workers, growing=True)
    if not cached and (finding := counted(view, process, size, workers=workers)):
        yield finding
        return

    blocks = trend([(snapshot.time, snapshot.blocks) for snapshot in process.snapshots]).rise
    if not view.record.probed or process.role == "other" or blocks * _BYTES_PER_BLOCK >= each / 2:
        if blocks:
            evidence = f"{rose}, with {blocks:,.0f} more Python objects, which no inspected variable leads to."
        else:
            evidence = f"{rose}. From outside, Python's objects and native memory look alike."
        fix = join(fix, "" if view.record.probed else fixes.LOOK_INSIDE)
        cause: Cause = "worker-growth" if workers else "main-growth"
        yield Finding(cause, f"something in {who}", int(size), fix, evidence, True, True)
        return

    if cached:
        yield cached
        return

    culprit, evidence = f"native memory in {who}", f"{rose}, and no inspected Python object accounts for it."
    if (idle := idle_gain(process)) >= each / 2:
        # Any job that allocates large tensors fragments its heap for a while.
        if size < max(2 * view.least_waste, view.peak / 4):
            return
        evidence += f" The allocator holds {format_size(idle)} more that has been freed."
        culprit = f"{who}, probably fragmentation in the allocator (a guess)"
        pinned = "Small objects that last are pinning freed memory. Have large blocks go straight back to the system:"
        fix = say(pinned, fixes.SMALL_BLOCKS)
    yield Finding("native-growth", culprit, int(size), fix, evidence, True, True)
