"""Recognising the objects that keep a descriptor open, or a native cache."""

import io
import mmap
import os
import socket
from typing import Any

import torch

from flatload._signals import ordinary
from flatload.objects.code import package_of

_LEAST_STEP = 48
# Objects of these classes open a file in native code. An h5py dataset keeps its file open too, but several share one.
_NATIVE_FILES = {
    ("h5py", "File"),
    ("netCDF4", "Dataset"),
    ("tables", "File"),
    ("rasterio", "DatasetReader"),
    ("sqlite3", "Connection"),
    ("cv2", "VideoCapture"),
    ("av", "InputContainer"),
    ("decord", "VideoReader"),
    ("soundfile", "SoundFile"),
    ("multiprocessing", "Connection"),
}
_READERS = {
    ("h5py", "File"),
    ("h5py", "Group"),
    ("h5py", "Dataset"),
    ("netCDF4", "Dataset"),
    ("netCDF4", "Variable"),
    ("tables", "File"),
    ("openslide", "OpenSlide"),
    ("cucim", "CuImage"),
    ("rasterio", "DatasetReader"),
}


def open_count() -> int:
    try:
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))  # Linux 6.2 added the first.
    except ordinary(OSError):  # There is no descriptor left to list them with.
        return 0


def next_notable(count: int) -> int:
    """Return the number of open files at which to look again for what holds them."""
    return count + max(_LEAST_STEP, count // 2)


_known: dict[tuple[str, str], tuple[bool, str]] = {}


def _traits(kind: type) -> tuple[bool, str]:
    """Return whether a class opens a file natively, and its package if it is a reader with a cache."""
    key = str(kind.__module__), kind.__name__  # The class itself would be kept alive.
    if (traits := _known.get(key)) is None:
        names = [(package_of(base.__module__), base.__name__) for base in kind.__mro__]
        package = next((name[0] for name in names if name in _READERS), "")
        traits = _known[key] = not _NATIVE_FILES.isdisjoint(names), package
    return traits


def reader_package(kind: type) -> str:
    return _traits(kind)[1]


def holds_descriptor(value: Any) -> bool:
    kind = type(value)
    if kind is torch.UntypedStorage:
        return bool(value.is_shared()) and torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    if kind is io.FileIO or kind is mmap.mmap:
        return not value.closed
    if issubclass(kind, socket.SocketType):
        return socket.SocketType.fileno(value) >= 0
    return _traits(kind)[0]
