"""Making a DataFrame or Series that is like another in everything but where its object columns are stored."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from flatload.containers.shared_list import SharedList
from flatload.sharing.in_place.frames import SharedColumn, SharedDtype, dtype_for


def holds_objects(dtype: Any) -> bool:
    """Strings that pyarrow stores are no Python objects, and are never copied."""
    if isinstance(dtype, np.dtype):
        return dtype.kind == "O"
    return isinstance(dtype, pd.StringDtype) and dtype.storage == "python"


def _columns(table: Any) -> Iterator[tuple[int, Any]]:
    if table.ndim == 1:
        return enumerate([table])
    plain = pd.DataFrame(table, copy=False)
    return ((position, plain.iloc[:, position]) for position in range(plain.shape[1]))


def shared_columns(table: Any) -> list[tuple[int, SharedColumn]]:
    """The columns that are in shared memory already, by position."""
    arrays = ((position, column.array) for position, column in _columns(table))
    return [(position, array) for position, array in arrays if isinstance(array, SharedColumn) and array.is_shared]


def object_columns(table: Any) -> Iterator[tuple[int, npt.NDArray[Any]]]:
    """The values of each column that holds ordinary Python objects, by position."""
    for position, column in _columns(table):
        if holds_objects(column.dtype) or (isinstance(column.dtype, SharedDtype) and not column.array.is_shared):
            values = np.asarray(column.array, object)
            # True and False are the same two objects in every row, and pandas takes only an ordinary column as a mask.
            if pd.api.types.infer_dtype(values) != "boolean":
                yield position, values


def with_shared_columns(table: Any, items: Mapping[int, SharedList[Any]]) -> Any:
    """A table of the same class and options, whose columns at these positions read from `items`."""
    columns = {}
    for position, column in _columns(table):
        if position in items:
            dtype = dtype_for(column)
            columns[position] = dtype.construct_array_type()(items[position], dtype=dtype)
    if table.ndim == 1:
        plain = pd.Series(columns[0], index=table.index, copy=False)
    else:
        plain = pd.DataFrame(table, copy=False).copy(deep=False)
        for position, array in columns.items():
            plain.isetitem(position, array)
        # An object column that stays may be a view of one block with the others, and would keep them alive.
        if any(map(holds_objects, plain.dtypes)):
            plain = plain.copy()
    # pandas has taken copies, which accept writes.
    for block in plain._mgr.blocks:
        if isinstance(block.values, SharedColumn) and block.values.is_shared:
            block.values = block.values.frozen()
    return _like(table, plain)


def _like(table: Any, plain: Any) -> Any:
    """Give `plain`'s data the class and options of `table`. A subclass's constructor may take other arguments."""
    twin = type(table)._from_mgr(plain._mgr, plain._mgr.axes)
    # A cached accessor refers to the original.
    own = {name: value for name, value in vars(table).items() if name not in vars(twin)}
    vars(twin).update({name: own[name] for name in own if name not in table._accessors | {"_cacher", "_cache"}})
    if table.ndim == 1:
        twin.name = table.name
    twin.attrs = table.attrs
    twin.flags.allows_duplicate_labels = table.flags.allows_duplicate_labels
    return twin
