"""Automatic sharing for one group of workers: finding what the dataset holds, and applying each one's means."""

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatload._stable import allow_first_path, stable
from flatload.objects.walk import ObjectNode
from flatload.packing.discovery import LargeContainer, find_outside_records
from flatload.sharing import copy_on_read, exposure, plan
from flatload.sharing.exposure import Exposure
from flatload.sharing.native import held_by_native_code
from flatload.sharing.plan import Choice, Means

_ROOT = "loader"
_LEAST_ITEMS = 256
_LEAST_BYTES = 32 * 1024
_LEAST_TOTAL_BYTES = 1024 * 1024


@stable
@dataclass(frozen=True)
class SharedPart:
    """A container that workers read without copying it, as `DataLoader.stats().shared` lists it.

    Attributes:
        path: Where the loader found it, such as "dataset.records".
        items: Its length.

    Example:
        >>> records = [{"name": f"row {number}"} for number in range(10_000)]
        >>> loader = flatload.DataLoader(records, batch_size=10_000, num_workers=1)
        >>> batches = list(loader)
        >>> loader.stats().shared
        (SharedPart(path='dataset', items=10000),)
    """

    path: str
    items: int


@dataclass(eq=False)
class PlannedData:
    """A large container or table, with the means chosen for it."""

    node: ObjectNode
    items: int
    exposure: Exposure
    choice: Choice
    found: LargeContainer | None = None
    """None for a table."""

    @property
    def path(self) -> str:
        return self.node.path.removeprefix(f"{_ROOT}.")


class AutoShare:
    """For forked workers. `spawned` has the subclass for those that are sent their dataset."""

    forked = True
    packed_bytes = 0

    def __init__(self, root: Any, workers: int) -> None:
        """Choose how to share each large thing that `root` holds. That takes a look at a few items of each."""
        self.workers = workers
        # A worker that isn't forked imports its own globals and classes.
        self._found = find_outside_records(_ROOT, root, _LEAST_ITEMS, through_code=self.forked)
        self.planned = [*self._plan_containers(), *_plan_tables(self._found.nodes)]
        if sum(one.exposure.size + 8 * one.items for one in self.planned) < _LEAST_TOTAL_BYTES:
            self.planned = []

    def _can_copy(self, part: Any) -> bool:
        return copy_on_read.AVAILABLE and copy_on_read.can_copy(part)

    def _choose(self, found: LargeContainer, exposed: Exposure) -> Choice:
        return plan.choose(found, exposed)

    def _plan_containers(self) -> Iterator[PlannedData]:
        for found in self._found.sources:
            length = len(found.container)
            exposed = exposure.estimate(found.sample, length, self._can_copy)
            # A forked worker copies the pages that it touches, and a spawned one is sent everything.
            if exposed.size + (0 if self.forked else 8 * length) >= _LEAST_BYTES:
                yield PlannedData(found.node, length, exposed, self._choose(found, exposed), found)
        for found in self._found.sources:
            found.sample.clear()  # An item that we held couldn't be copied on read.

    @functools.cached_property
    def _native(self) -> dict[ObjectNode, str]:
        return held_by_native_code(self._found.nodes.values())

    def advice(self, data: PlannedData) -> str:
        """What to do about something that isn't shared."""
        if data.node in self._native:
            return "Keep this data in a form that consists of a few large arrays, as scipy's CSR matrix does."
        if data.path.startswith("dataset"):
            return "Call flatload.share(dataset) once it is built, or keep this data in a few large arrays."
        return "Keep this data in a flatload.SharedList or SharedDict, or in a few large arrays."

    def _with_means(self, means: Means) -> list[LargeContainer]:
        return [one.found for one in self.planned if one.found and one.choice.means is means]

    def parts(self) -> tuple[SharedPart, ...]:
        return tuple(SharedPart(one.path, one.items) for one in self.planned if one.choice.means is not Means.NONE)

    def install(self) -> bool:
        """In a forked worker: start to copy on read. Returns whether any container does."""
        copied = self._with_means(Means.COPY_ON_READ)
        for source in copied:
            copy_on_read.start(source.container)
        return bool(copied)


def _plan_tables(nodes: dict[int, ObjectNode]) -> Iterator[PlannedData]:
    """Object arrays and DataFrames. C code reads their items directly, so neither means can serve them."""
    pandas = sys.modules.get("pandas")  # If it isn't imported, no DataFrame exists.
    for node in nodes.values():
        table, kind = node.value, type(node.value)
        if kind is np.ndarray and table.dtype == object and table.size >= _LEAST_ITEMS:
            sample, cells = table.flat[:: table.size // 64].tolist(), table.size
        elif pandas and kind in (pandas.DataFrame, pandas.Series) and len(table) >= _LEAST_ITEMS:
            columns = [table] if kind is pandas.Series else [table.iloc[:, i] for i in range(min(table.shape[1], 64))]
            arrays = [np.asarray(column.array) for column in columns if _holds_objects(column.dtype)]
            sample, cells = [item for one in arrays for item in one[:: len(one) // 64]], len(table) * len(arrays)
        else:
            continue
        if sample and (exposed := exposure.estimate(sample, cells, lambda part: False)).size >= _LEAST_BYTES:
            reason = f"C code reads the Python objects in a {'numpy array' if kind is np.ndarray else kind.__name__}"
            yield PlannedData(node, len(table), exposed, Choice(Means.NONE, reason))


def _holds_objects(dtype: Any) -> bool:
    return bool(dtype == np.dtype(object) or getattr(dtype, "storage", None) == "python")


allow_first_path(SharedPart, "flatload.sharing.automatic")
