"""Recognising the objects that keep a descriptor open, or memory that Python can't see."""

import io
import mmap
import os
import re
import socket
import sys
import types
from typing import Any, NamedTuple

import torch

from flatload._signals import ordinary
from flatload.objects.code import package_of

_LEAST_STEP = 48
# Objects of these classes open a file in native code. An h5py dataset keeps its file open too, but several share one.
_NATIVE_FILES = re.compile(
    r"h5py.File|netCDF4.Dataset|tables.File|rasterio.DatasetReader|sqlite3.Connection|cv2.VideoCapture"
    r"|av.InputContainer|decord.VideoReader|soundfile.SoundFile|multiprocessing.Connection"
)
# Each of these stands for all that it holds: a cache of what has been read, or a figure's pixels.
_WRAPPERS = re.compile(
    r"h5py.(File|Group|Dataset)|netCDF4.(Dataset|Variable)|tables.File|openslide.OpenSlide|cucim.CuImage"
    r"|rasterio.DatasetReader|matplotlib.Figure(ManagerBase)?"
)
# The compiled classes of these packages are small, or are measured.
_MEASURED = (sys.stdlib_module_names - {"_lzma", "_bz2", "_ctypes"}) | {"numpy", "torch", "pandas", "PIL", "flatload"}


def open_count() -> int:
    try:
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))  # Linux 6.2 added the first.
    except ordinary(OSError):  # There is no descriptor left to list them with.
        return 0


def next_notable(count: int) -> int:
    """Return the number of open files at which to look again for what holds them."""
    return count + max(_LEAST_STEP, count // 2)


class Traits(NamedTuple):
    opens_a_file: bool
    is_wrapper: bool
    native: str
    """If its instances may hold much memory that Python can't see, the name of the class or base that does."""


_known: dict[tuple[str, str], Traits] = {}


def traits(kind: type) -> Traits:
    key = str(kind.__module__), kind.__name__  # The class itself would be kept alive.
    if key not in _known:
        names = [f"{package_of(base.__module__)}.{base.__name__}" for base in kind.__mro__]
        file, wrapper = (next(filter(known.fullmatch, names), "") for known in (_NATIVE_FILES, _WRAPPERS))
        compiled = next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType)
        is_opaque = _MEASURED.isdisjoint(map(package_of, (kind.__module__, compiled.__module__)))
        _known[key] = Traits(bool(file), bool(wrapper), wrapper or file or names[0] * is_opaque)
    return _known[key]


def holds_descriptor(value: Any) -> bool:
    kind = type(value)
    if kind is torch.UntypedStorage:
        return bool(value.is_shared()) and torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    if kind is io.FileIO or kind is mmap.mmap:
        return not value.closed
    if issubclass(kind, socket.SocketType):
        return socket.SocketType.fileno(value) >= 0
    return traits(kind).opens_a_file
