"""Fixes for memory that native libraries hold."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from flatload.doctor.diagnosis.fixes.keeping import limit_items
from flatload.doctor.diagnosis.fixes.program import Program
from flatload.doctor.diagnosis.fixes.text import Patch, command, join, say, with_keyword
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import MemoryHolder

_CACHE_BYTES = 16 * MIB
_MOST_OPEN = 32


class ReaderLibrary(NamedTuple):
    files: str
    cache: str
    setting: str
    line: str
    """A line that bounds the cache, for when the call that opens the files isn't found."""


LIBRARIES = {
    "h5py": ReaderLibrary(
        "HDF5 files or datasets",
        "HDF5 keeps a chunk cache for each open dataset",
        "rdcc_nbytes",
        'file = h5py.File(path, "r", rdcc_nbytes={each})',
    ),
    "netCDF4": ReaderLibrary(
        "netCDF files or variables",
        "netCDF keeps a chunk cache for each variable of an open file",
        "set_chunk_cache",
        "netCDF4.set_chunk_cache({each})",
    ),
    "tables": ReaderLibrary(
        "PyTables files",
        "HDF5 keeps a chunk cache for each open dataset",
        "CHUNK_CACHE_SIZE",
        "tables.parameters.CHUNK_CACHE_SIZE = {each}",
    ),
    "openslide": ReaderLibrary(
        "slides",
        "OpenSlide keeps a cache of 32 MiB of tiles for each open slide",
        "set_cache",
        "slide.set_cache(openslide.OpenSlideCache({each}))",
    ),
    "cucim": ReaderLibrary(
        "slides",
        "cuCIM can keep a cache of tiles in each process",
        "CuImage.cache",
        'cucim.CuImage.cache("per_process", memory_capacity=64)',
    ),
    "rasterio": ReaderLibrary(
        "rasters",
        "GDAL keeps a cache of blocks in each process, by default of 5% of RAM",
        "GDAL_CACHEMAX",
        'os.environ["GDAL_CACHEMAX"] = "64"',
    ),
}


def reader_caches(view: RecordView, holders: Sequence[MemoryHolder]) -> str:
    parts = []
    for package in dict.fromkeys(holder.reader for holder in holders):
        library, patch = LIBRARIES[package], Patch()
        count = sum(holder.readers for holder in holders if holder.reader == package)
        each = 1 << min(max(_CACHE_BYTES // count, 1 << 16), MIB).bit_length() - 1
        if package == "h5py":
            for file, call in view.program.calls("File"):
                modes = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
                if "h5py" in file.text and not any(file.code(mode)[1:-1] in ("w", "w-", "x") for mode in modes):
                    patch.replace(file, call, with_keyword(file, call, "rdcc_nbytes", str(each)))
        elif package == "openslide":
            _bound_slides(view.program, patch, each)
        sentence = f"{library.cache}. Bound it with {library.setting}"
        line = library.line.format(each=each)
        imports = [f"import {module}" for module in (package, "os") if f"{module}." in line]
        parts.append(patch.or_pattern(sentence, *imports, line))
    if many := [holder for holder in holders if holder.kind.endswith(("dict", "Dict")) and holder.readers > _MOST_OPEN]:
        limits = [limit_items(view.program, holder, _MOST_OPEN) for holder in many]
        parts += [say("Or keep fewer of them open, which also frees what each holds besides its cache."), *limits]
    return join(*parts)


def _bound_slides(program: Program, patch: Patch, size: int) -> None:
    for file, call in program.calls("OpenSlide") + program.calls("open_slide"):
        patch.replace(file, call, f"with_small_cache({file.code(call)})", needs="openslide")
        outermost = next(node for node in file.around(call) if node in file.tree.body)
        assert isinstance(outermost, ast.stmt)
        function = ["def with_small_cache(slide):", f"    slide.set_cache(openslide.OpenSlideCache({size}))"]
        patch.add_before(file, outermost, *function, "    return slide")


def kernel_cache() -> str:
    return say(
        "oneDNN compiles and keeps a kernel for each input shape. Pad inputs to a few fixed sizes, or set this before "
        "starting the script:",
        "export ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 LRU_CACHE_CAPACITY=1",
    )


def fragmentation() -> str:
    return say(
        "Small objects that last are pinning freed memory. Have large blocks go straight back to the system, by "
        "setting this before starting the script:",
        "export MALLOC_MMAP_THRESHOLD_=65536",
    )


def profile(view: RecordView) -> str:
    sentence = "Close each file, decoder or figure that a step opens. To find the call that allocates, run it under"
    if not "".join(view.record.command[:1]).endswith(("-m", ".py")):  # memray runs only a script or a module.
        return say(f"{sentence} a native profiler, such as memray.")
    run = command(["memray", "run", "--native", "--follow-fork", *view.record.command])
    return say(f"{sentence} a native profiler:", "pip install memray", run)
