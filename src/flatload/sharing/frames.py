"""DataFrames whose object columns live in shared memory."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import infer_dtype, is_list_like

from flatload._errors import BadTypeError
from flatload._stable import stable
from flatload.containers.base import refuse
from flatload.containers.object_array import objects_at
from flatload.containers.shared_list import SharedList

Rows = npt.NDArray[np.intp]


@stable
class SharedDtype(ExtensionDtype):  # type: ignore[misc]
    name = "shared[object]"
    type = object
    na_value = np.nan

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedColumn

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        """A row, or a concatenation, is of ordinary objects."""
        return np.dtype(object)


@stable
class SharedColumn(ExtensionArray):  # type: ignore[misc]
    """Rows of a SharedList. Selecting from it stores only row numbers, of which -1 means a missing value."""

    dtype = SharedDtype()

    def __init__(self, items: SharedList[Any], rows: range | Rows | None = None) -> None:
        self._items = items
        self._rows = range(len(items)) if rows is None else rows

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        return scalars if isinstance(scalars, cls) else cls(SharedList(scalars))

    @classmethod
    def _from_scalars(cls, scalars: Any, *, dtype: Any) -> Self:
        raise TypeError("What is computed from a shared column is an ordinary one.")

    @classmethod
    def _from_factorized(cls, values: Any, original: Any) -> Self:
        return cls(SharedList(values))

    @classmethod
    def _concat_same_type(cls, to_concat: Any) -> Self:
        return cls(SharedList(item for column in to_concat for item in column))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        """What it takes in this process alone."""
        return 0 if isinstance(self._rows, range) else self._rows.nbytes

    def _read(self, row: Any) -> Any:
        return self._items[row] if row >= 0 else np.nan

    def _row_array(self) -> Rows:
        rows = self._rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return self._read(self._rows[key])
        if isinstance(key, slice):
            return type(self)(self._items, self._rows[key])
        return type(self)(self._items, self._row_array()[check_array_indexer(self, key)])

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._rows)

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        indices, rows = np.asarray(indices, np.intp), self._rows
        if isinstance(rows, range) and ((indices >= 0) & (indices < len(rows))).all():
            return type(self)(self._items, rows.start + indices * rows.step)
        if allow_fill and not pd.isna(fill_value):
            return self._from_sequence(take(np.asarray(self), indices, allow_fill=True, fill_value=fill_value))
        return type(self)(self._items, take(self._row_array(), indices, allow_fill=allow_fill, fill_value=-1))

    def copy(self) -> Self:
        return type(self)(self._items, self._rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        rows = self._row_array()
        array = np.full(len(rows), np.nan, object)
        array[rows >= 0] = objects_at(self._items, rows[rows >= 0])
        return array.astype(dtype or object, copy=False)

    def isna(self) -> Any:
        return pd.isna(np.asarray(self))

    def _ordinary(self) -> Any:
        return pd.Series(np.asarray(self), dtype=object, copy=False)

    def _reduce(self, name: str, *, skipna: bool = True, keepdims: bool = False, **options: Any) -> Any:
        result = getattr(self._ordinary(), name)(skipna=skipna)
        return np.array([result], object) if keepdims else result

    def value_counts(self, dropna: bool = True) -> Any:
        return self._ordinary().value_counts(dropna=dropna, sort=False)

    def __getattr__(self, name: str) -> Any:
        """The `.str` accessor's methods, on a temporary copy."""
        if name.startswith("_str_"):
            return getattr(self._ordinary().array, name)
        raise AttributeError(name)

    __setitem__ = refuse("assignment to a column's cells", "pandas.Series.astype(object)")


def _operator(name: str) -> Callable[[SharedColumn, Any], Any]:
    def method(self: SharedColumn, other: Any) -> Any:
        if isinstance(other, pd.Series | pd.DataFrame | pd.Index):
            return NotImplemented
        return getattr(self._ordinary(), name)(np.asarray(other) if is_list_like(other) else other).to_numpy()

    return method


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__add__", "__radd__"):
    setattr(SharedColumn, _name, _operator(_name))


@stable
class SharedTextDtype(SharedDtype):
    """pandas offers `.str` only on a dtype whose values are strings."""

    name = "shared[str]"
    type = str

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedTextColumn


@stable
class SharedTextColumn(SharedColumn):
    dtype = SharedTextDtype()


def _holds_objects(dtype: Any) -> bool:
    """Strings that pyarrow stores are no Python objects, and are never copied."""
    return bool(dtype == np.dtype(object) or (isinstance(dtype, pd.StringDtype) and dtype.storage == "python"))


def with_shared_columns(table: Any, left_alone: Callable[[str], None]) -> Any:
    """A DataFrame or Series like this one, with its object columns shared. None if it has none."""
    if isinstance(table, pd.Series):
        frame = with_shared_columns(table.to_frame(), left_alone)
        return None if frame is None else frame.iloc[:, 0].rename(table.name)
    columns = {}
    for position, dtype in enumerate(table.dtypes):
        if _holds_objects(dtype):
            try:
                column = table.iloc[:, position]
                kind = SharedTextColumn if infer_dtype(column) == "string" else SharedColumn
                columns[position] = kind(SharedList(column.array))
            except BadTypeError as error:
                left_alone(f"in the column {table.columns[position]!r}, {error}")
    if not columns:
        return None
    shared = table.copy(deep=False)
    for position, column in columns.items():
        shared.isetitem(position, column)
    # An object column that stays may be a view of one block with the others, and would keep them alive.
    return shared.copy() if any(map(_holds_objects, shared.dtypes)) else shared
