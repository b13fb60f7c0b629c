"""The arrays that `CachedArray` can wrap. Neither library is imported unless the user's array comes from it."""

import functools
import importlib
import os
import sys
from typing import Any

import numpy as np

from flatload._errors import BadTypeError, BadValueError
from flatload._stable import stable
from flatload.memory.usage import exists


@stable
class ZarrSource:
    pointwise = True
    """Whether several lists of integers select single points, as in numpy."""

    def __init__(self, array: Any) -> None:
        try:
            _ = array.chunks
        except NotImplementedError as error:
            raise BadValueError(
                "CachedArray needs chunks of one shape, and this zarr array's vary. Store it with regular chunks, or "
                "put @shared_cache on the function that reads one."
            ) from error
        self.array = array
        self.boxes_scalars = _zarr_boxes_scalars()
        """Whether a single element is returned as a 0-d array. Index it with `ArraySelection.is_plain`."""


@functools.cache
def _zarr_boxes_scalars() -> tuple[bool, bool]:
    """Test when the installed zarr returns a 0-d array for a single element, which varies between releases."""
    probe = sys.modules["zarr"].zeros(1)
    return isinstance(probe[0, ...], np.ndarray), isinstance(probe[0], np.ndarray)


@stable
class Hdf5Source:
    """An h5py dataset. Those can't be pickled, so a spawned worker opens the file again."""

    pointwise = False
    boxes_scalars = False, False

    def __init__(self, dataset: Any) -> None:
        if dataset.chunks is None:
            raise BadValueError(
                f"The HDF5 dataset {dataset.name} isn't chunked, so there is nothing to decode, and the system's file "
                f"cache shares it already. Read it directly."
            )
        self.array = dataset
        self._path, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self._can_reopen = dataset.file.mode == "r" and exists(self._path)

    @functools.cached_property
    def array(self) -> Any:
        return importlib.import_module("h5py").File(self._path, "r")[self._name]

    def __getstate__(self) -> dict[str, Any]:
        if not self._can_reopen:
            raise BadValueError(
                f"A CachedArray over the HDF5 dataset {self._name} can't be copied or sent to a spawned process, "
                f'which has to open the file again. Open it from a path, with h5py.File(path, "r").'
            )
        return {name: value for name, value in vars(self).items() if name != "array"}


def source_of(array: Any) -> ZarrSource | Hdf5Source:
    if isinstance(array, getattr(sys.modules.get("zarr"), "Array", ())):
        return ZarrSource(array)
    if isinstance(array, getattr(sys.modules.get("h5py"), "Dataset", ())):
        return Hdf5Source(array)
    remedy = (
        'Pick one of its arrays, as in CachedArray(group["name"]).'
        if hasattr(array, "keys")
        else "An array in memory needs no cache; for other stores, put @shared_cache on the function that reads one."
    )
    raise BadTypeError(f"CachedArray wraps a zarr array or an h5py dataset, not a {type(array).__name__}. {remedy}")
