"""Automatic sharing for one group of workers: finding what the dataset holds, and applying each one's means."""

import abc
import functools
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

import numpy as np

from flatload._stable import allow_first_path, stable
from flatload.objects.sizes import Exposure
from flatload.objects.type_checks import type_is_checked
from flatload.objects.walk import ObjectNode
from flatload.packing.discovery import LargeContainer, find_outside_records
from flatload.sharing.native import held_by_native_code
from flatload.sharing.plan import READ_ONLY_ADVICE, Choice, Means

_ROOT = "loader"
_LEAST_ITEMS = 256
_LEAST_BYTES = 32 * 1024
_LEAST_TOTAL_BYTES = 1024 * 1024
_TYPE_CHECKED = Choice(Means.NONE, "the dataset's code may test its type with `is`, where `==` or isinstance would do")
_LOSER = Choice(Means.NONE, "earlier workers copied nearly all of it even so, and sharing it only added to that")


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
    uncovered: int | None = None
    """The bytes that a forked worker copies all the same, if that isn't all of them."""

    @property
    def path(self) -> str:
        return self.node.path.removeprefix(f"{_ROOT}.")


class AutoShare(abc.ABC):
    """`forked` and `spawned` each have a subclass."""

    forked: bool
    packed_bytes = 0

    def __init__(self, root: Any, workers: int, losers: Container[str]) -> None:
        """Choose how to share each large thing that `root` holds, but for the paths in `losers`, from a few items."""
        self.workers, self._losers = workers, losers
        # A worker that isn't forked imports its own globals and classes.
        self._found = find_outside_records(_ROOT, root, _LEAST_ITEMS, through_code=self.forked)
        exposures = [(found, Exposure.of_items(found.sample, len(found.container))) for found in self._found.sources]
        # A forked worker copies the pages that it touches, and a spawned one is sent everything.
        slot = 0 if self.forked else 8
        large = [(found, one) for found, one in exposures if one.size + slot * len(found.container) >= _LEAST_BYTES]
        tables = list(_plan_tables(self._found.nodes))
        total = sum(one.size + 8 * len(found.container) for found, one in large)
        total += sum(one.exposure.size + 8 * one.items for one in tables)
        self.planned = [*starmap(self._plan, large), *tables] if total >= _LEAST_TOTAL_BYTES else []
        for found in self._found.sources:
            found.sample.clear()  # An item that we held couldn't be copied on read.

    @abc.abstractmethod
    def _choose(self, found: LargeContainer, exposed: Exposure) -> Choice: ...

    def own_bytes(self) -> int:
        """The memory that the means themselves take."""
        return self.packed_bytes

    @functools.cached_property
    def _is_checked(self) -> Callable[[ObjectNode], bool]:
        return type_is_checked(self._found.nodes)

    def _plan(self, found: LargeContainer, exposed: Exposure) -> PlannedData:
        data = PlannedData(found.node, len(found.container), exposed, _LOSER, found)
        if data.path not in self._losers:
            data.choice = _TYPE_CHECKED if self._is_checked(found.node) else self._choose(found, exposed)
        return data

    @functools.cached_property
    def _native(self) -> dict[ObjectNode, str]:
        return held_by_native_code(self._found.nodes.values())

    def advice(self, data: PlannedData) -> str:
        """What to do about something that isn't shared."""
        if data.choice is _LOSER:
            return READ_ONLY_ADVICE
        if data.node in self._native:
            return "Keep this data in a form that consists of a few large arrays, as scipy's CSR matrix does."
        if data.path.startswith("dataset"):
            return "Call flatload.share(dataset) once it is built, or keep this data in a few large arrays."
        return "Keep this data in a flatload.SharedList or SharedDict, or in a few large arrays."

    def _with_means(self, means: Means) -> list[LargeContainer]:
        return [one.found for one in self.planned if one.found and one.choice.means is means]

    def parts(self) -> tuple[SharedPart, ...]:
        return tuple(SharedPart(one.path, one.items) for one in self.planned if one.choice.means is not Means.NONE)


def _plan_tables(nodes: dict[int, ObjectNode]) -> Iterator[PlannedData]:
    """C code reads a table's items directly, so neither means can serve it."""
    for node in nodes.values():
        if not (columns := object_columns(node.value)):
            continue
        kind = type(node.value)
        sample = [item for one in columns for item in (islice(one, 4) if kind is deque else one[:: len(one) // 64])]
        if (exposed := Exposure.of_items(sample, sum(map(len, columns)))).size >= _LEAST_BYTES:
            reason = f"C code reads the Python objects in a {'numpy array' if kind is np.ndarray else kind.__name__}"
            yield PlannedData(node, len(node.value), exposed, Choice(Means.NONE, reason))


def object_columns(table: Any) -> list[Any]:
    """The sequences of Python objects in a large object array, DataFrame, Series or deque."""
    kind, pandas = type(table), sys.modules.get("pandas")  # If it isn't imported, no DataFrame exists.
    if kind is np.ndarray and table.dtype == object and table.size >= _LEAST_ITEMS:
        return [table.flat]
    if kind is deque and len(table) >= _LEAST_ITEMS:
        return [table]
    if pandas and kind in (pandas.DataFrame, pandas.Series) and len(table) >= _LEAST_ITEMS:
        series = [table] if kind is pandas.Series else [table.iloc[:, i] for i in range(min(table.shape[1], 64))]
        return [np.asarray(one.array) for one in series if _holds_objects(one.dtype)]
    return []


def _holds_objects(dtype: Any) -> bool:
    return bool(dtype == np.dtype(object) or getattr(dtype, "storage", None) == "python")


allow_first_path(SharedPart, "flatload.sharing.automatic")
