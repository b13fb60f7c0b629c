"""Sending a dataset to spawned workers: packed containers as handles, and large arrays as shared memory."""

import mmap
import os
import pickle
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import numpy.typing as npt

from flatload.memory.arena import Arena
from flatload.memory.parcel import Parcel
from flatload.sharing.pack import Pack
from flatload.sharing.session import Description, Session

_LARGE_ARRAY = 8192
_COPIED_AT_ONCE = 1 << 24


def wrap(value: Any, pack: Pack | None, packed: Mapping[int, Description], *, share_arrays: bool) -> list[Parcel]:
    """Pickle `value` for `unwrap`, leaving out the containers whose ids are in `packed`."""
    # A worker that writes to an array gets its own copy of those pages, just as it would have its own array.
    arrays = Arena(copy_on_write=True)
    placed: dict[int, tuple[Any, Any]] = {}

    class Pickler(ForkingPickler):
        def persistent_id(self, value: Any) -> Any:
            kind = type(value)
            if share_arrays and kind in (np.ndarray, np.memmap) and _is_large(value):
                if id(value) not in placed:
                    placed[id(value)] = value, (len(placed), *(_in_file(value) or _place(value, arrays)))
                return placed[id(value)][1]
            return packed.get(id(value))

    # The arena has its final form only once the value has been pickled, but is needed first.
    body = Parcel.wrap(value, Pickler if packed or share_arrays else ForkingPickler)
    return [Parcel.wrap((pack, arrays)), body]


def unwrap(parcels: list[Parcel], session: Session) -> Any:
    pack, arrays = parcels[0].open()
    placed: dict[int, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            if isinstance(name, Description):
                return session.stand_in(name, pack)
            number, kind, shape, dtype, strides, offset, file = name
            if number not in placed:
                memory = arrays.view(0, arrays.size) if file is None else np.memmap(file, mode="c")
                placed[number] = np.ndarray(shape, dtype, memory, offset, strides).view(kind)
            return placed[number]

    return parcels[1].open(Unpickler)


def _is_large(array: npt.NDArray[Any]) -> bool:
    return array.nbytes >= _LARGE_ARRAY and not array.dtype.hasobject and array.dtype.kind != "T"


def _place(array: npt.NDArray[Any], arena: Arena) -> tuple[Any, ...]:
    """Copy an array into the arena, in the order that pickle would give it."""
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    rows = np.atleast_1d(array.T if fortran else array)
    offset, step = arena.align(), max(_COPIED_AT_ONCE * len(rows) // rows.nbytes, 1)
    for start in range(0, len(rows), step):
        arena.append(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data)
    return type(array), array.shape, array.dtype, array.strides if fortran else None, offset, None


def _in_file(array: npt.NDArray[Any]) -> tuple[Any, ...] | None:
    """Where a worker can map the array for itself, if it is a view of a file that has its current contents."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or root.mode == "c":
        return None
    if root.filename is None or not os.path.exists(root.filename):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return type(array), array.shape, array.dtype, array.strides, offset, os.fspath(root.filename)
