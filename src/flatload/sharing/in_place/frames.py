"""The pandas extension types of a column that lives in shared memory.

Selecting rows stores only their numbers. Any other operation is done by pandas itself, on a temporary ordinary column,
so that it answers as the original did. pandas computes many results by writing to a copy, so a copy accepts writes,
and becomes an ordinary array inside at the first one.
"""

import builtins
from collections.abc import Callable, Iterator, Sequence
from copy import copy as shallow_copy
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, no_default, register_extension_dtype, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import infer_dtype, is_list_like, is_scalar, pandas_dtype

from flatload._errors import BadTypeError, FlatloadError
from flatload._stable import stable
from flatload.containers.base import read_only_message
from flatload.containers.object_array import Objects, objects_at
from flatload.containers.shared_list import SharedList

Rows = npt.NDArray[np.intp]

_OBJECT = np.dtype(object)
_ORDINARY_COPY = "pandas.Series.copy"
# pandas doesn't look at an extension array's values to infer their type, and asks the dtype for a `base` instead. It
# offers `.str` on a mixed column too, such as one of lists.
_BASES = {
    "string": "string",
    "mixed": "string",
    "mixed-integer": "string",
    "empty": "string",
    "bytes": "S",
    "integer": "int64",
    "floating": "float64",
}
# Code calls these on `column.values`, which was a numpy array.
_ARRAY_METHODS = frozenset({"cumsum", "flatten", "nonzero", "reshape", "squeeze"})
_REDUCTIONS = frozenset({"max", "mean", "min", "std"})


@stable
@register_extension_dtype
class SharedDtype(ExtensionDtype):  # type: ignore[misc]
    """It remembers the column's former dtype. Old pickles have no attributes, and use the class's."""

    name = "shared[object]"
    _metadata = ("original", "base")
    original: Any = _OBJECT
    base: str | None = "string"
    has_text = False

    @property
    def type(self) -> Any:
        return self.original.type

    @property
    def na_value(self) -> Any:
        return getattr(self.original, "na_value", np.nan)

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedColumn

    @property
    def index_class(self) -> Any:
        return _OrdinaryIndex

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        """A row, or a concatenation with other columns, is ordinary."""
        originals = {dtype.original if isinstance(dtype, SharedDtype) else dtype for dtype in dtypes}
        return originals.pop() if len(originals) == 1 else _OBJECT

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            # pandas matches regular expressions only in a column whose dtype equals "string", and skips any other.
            return other == self.name or (other == "string" and self.has_text)
        return builtins.type(other) is builtins.type(self) and bool(super().__eq__(other))

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        """Parquet and Feather files record this, and must open where flatload isn't imported."""
        return str(self.original)

    def __repr__(self) -> str:
        return self.name


class _OrdinaryIndex(pd.Index):  # type: ignore[misc]
    """Makes ordinary indexes of shared columns, since looking up a label needs a hash table of real objects."""

    @classmethod
    def _simple_new(cls, values: Any, name: Any = None, refs: Any = None) -> Any:
        return pd.Index(values._ordinary(), name=name)


@stable
class SharedColumn(ExtensionArray):  # type: ignore[misc]
    """Rows of a SharedList, of which -1 means a missing value. Or, once it has been changed, an object array."""

    dtype = SharedDtype()
    _writable = False

    def __init__(
        self, items: SharedList[Any] | Objects, rows: range | Rows | None = None, dtype: SharedDtype | None = None
    ) -> None:
        self._items = items
        self._rows = range(len(items)) if rows is None else rows
        if dtype is not None:
            self.dtype = dtype

    @property
    def is_shared(self) -> bool:
        return isinstance(self._items, SharedList)

    @property
    def _shared_as(self) -> str | None:
        return self._items._shared_as if isinstance(self._items, SharedList) else None

    def frozen(self) -> Self:
        """The same rows, in a column that refuses writes."""
        return type(self)(self._items, self._rows, self.dtype)

    def _selected(self, rows: range | Rows, *, writable: bool = True) -> Self:
        column = type(self)(self._items, rows, self.dtype)
        column._writable = writable
        return column

    def _holding(self, values: Any) -> Self:
        return self._from_sequence(values, dtype=self.dtype)

    def _like(self, series: Any) -> Self:
        return self._holding(series.to_numpy(object, copy=True))

    def _ordinary(self) -> Any:
        """A temporary Series that is what this column was before it was shared."""
        return pd.Series(np.asarray(self), dtype=self.dtype.original, copy=False)

    # Construction

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        dtype = None if dtype is None else pandas_dtype(dtype)
        if isinstance(scalars, cls) and (dtype is None or dtype == scalars.dtype):
            return scalars.copy() if copy else scalars
        if isinstance(scalars, np.ndarray | ExtensionArray) and scalars.ndim == 1:
            values = scalars.astype(object, copy=copy)
        else:
            values = np.fromiter(scalars, object)
        column = cls(values, dtype=dtype if isinstance(dtype, SharedDtype) else None)
        column._writable = True
        return column

    @classmethod
    def _from_sequence_of_strings(cls, strings: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        return cls._from_sequence(strings, dtype=dtype, copy=copy)

    @classmethod
    def _from_scalars(cls, scalars: Any, *, dtype: Any) -> Self:
        raise TypeError("What is computed from a shared column is an ordinary one.")

    @classmethod
    def _from_factorized(cls, values: Any, original: Any) -> Self:
        return cls._from_sequence(values, dtype=original.dtype)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        first = max(to_concat, key=lambda column: column.dtype.has_text)
        if not all(column.is_shared for column in to_concat):
            return first._holding(np.concatenate([np.asarray(column) for column in to_concat]))
        if all(column._items is first._items for column in to_concat):
            return first._selected(np.concatenate([column._row_array() for column in to_concat]))
        return cls(SharedList(item for column in to_concat for item in column), dtype=first.dtype).copy()

    # Reading and selecting

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        """What it takes in this process alone."""
        return sum(part.nbytes for part in (self._items, self._rows) if isinstance(part, np.ndarray))

    def memory_usage(self, deep: bool = False) -> int:
        return self.nbytes if self.is_shared else int(self._ordinary().memory_usage(index=False, deep=deep))

    def _read(self, row: Any) -> Any:
        return self._items[row] if row >= 0 else self.dtype.na_value

    def _row_array(self) -> Rows:
        rows = self._rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            if not -len(self._rows) <= key < len(self._rows):
                raise IndexError(f"index {key} is out of bounds for axis 0 with size {len(self)}")
            return self._read(self._rows[key])
        if isinstance(key, tuple):  # Such as `[..., 2:]`, or `[:, None]` for two dimensions.
            parts = [part for part in key if part is not Ellipsis]
            return self[parts[0]] if len(parts) == 1 else np.asarray(self)[key]
        key = slice(None) if key is Ellipsis else check_array_indexer(self, key)
        if not self.is_shared:
            column = self._holding(self._items[key])
        elif isinstance(key, slice):
            column = self._selected(self._rows[key], writable=self._writable)
        else:
            return self._selected(self._row_array()[key])
        if isinstance(key, slice) and getattr(self, "_readonly", False):
            column._readonly = True
        return column

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._rows)

    def __contains__(self, item: Any) -> bool:
        if is_scalar(item) and pd.isna(item):
            return any(value is item or (type(value) is type(item) and pd.isna(value)) for value in self)
        return item in self._ordinary().array

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None, **numpy_options: Any) -> Self:
        indices, rows = np.asarray(indices, np.intp), self._rows
        if self.is_shared and isinstance(rows, range) and ((indices >= 0) & (indices < len(rows))).all():
            return self._selected(rows.start + indices * rows.step)
        if fill_value is None or (fill_value is np.nan and self.dtype.original != _OBJECT):
            fill_value = self.dtype.na_value
        if self.is_shared and (not allow_fill or fill_value is self.dtype.na_value):
            return self._selected(take(self._row_array(), indices, allow_fill=allow_fill, fill_value=-1))
        return self._holding(take(np.asarray(self), indices, allow_fill=allow_fill, fill_value=fill_value))

    def copy(self) -> Self:
        return self._selected(self._rows) if self.is_shared else self._holding(self._items.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if isinstance(self._items, np.ndarray):
            array = self._items.copy() if copy else self._items.view()
            if not copy and getattr(self, "_readonly", False):
                array.flags.writeable = False
        elif copy is False:
            raise ValueError("A shared column has no array of objects to return without making a copy.")
        else:
            rows = self._row_array()
            array = np.full(len(rows), self.dtype.na_value, object)
            array[rows >= 0] = objects_at(self._items, rows[rows >= 0])
        return array.astype(dtype or object, copy=False)

    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: Any = no_default) -> Any:
        if self.is_shared:
            options = {} if na_value is no_default else {"na_value": na_value}
            return self._ordinary().to_numpy(dtype, copy=True, **options)
        return super().to_numpy(dtype, copy, na_value)

    # Writing

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._writable:
            # When a whole column is assigned, pandas replaces a TypeError with one that blames the value.
            error = FlatloadError if isinstance(key, slice) and key == slice(None) else BadTypeError
            raise error(read_only_message(self, "assignment to a column's cells", _ORDINARY_COPY))
        if getattr(self, "_readonly", False):
            raise ValueError("Cannot modify read-only array")
        key = check_array_indexer(self, key[0] if isinstance(key, tuple) and len(key) == 1 else key)
        if not isinstance(key, int | np.integer) and isinstance(value, list | ExtensionArray):
            value = np.fromiter(value, object)
        values = np.asarray(self)
        values[key] = value
        self._items, self._rows = values, range(len(values))
        self._notice_text(value)

    def _notice_text(self, written: Any) -> None:
        """Once a column has been given strings, pandas must offer `.str` and regular expressions on it."""
        values = written if isinstance(written, np.ndarray) else [written]
        if not self.dtype.has_text and any(isinstance(value, str) for value in values):
            self.dtype = shallow_copy(self.dtype)
            self.dtype.base, self.dtype.has_text = "string", True

    def _putmask(self, mask: Any, value: Any) -> None:
        """There is a value for each row, or only for each row that is written."""
        self[mask] = value[mask] if is_list_like(value) and len(value) == len(self) else value

    def _validate_setitem_value(self, value: Any) -> Any:
        """pandas asks this of a column of strings. This one takes anything."""
        return value

    _maybe_convert_setitem_value = _validate_setitem_value  # Its name before pandas 3.1.

    def fillna(self, value: Any, limit: int | None = None, copy: bool = True, **older: Any) -> Self:
        if not copy and not self._writable:  # pandas would take a TypeError to mean that `copy` is unknown.
            raise FlatloadError(read_only_message(self, "fillna() in place", _ORDINARY_COPY))
        filled: Self = super().fillna(value, limit=limit, **older)
        if not copy:
            self[:] = filled
        return filled if copy else self[:]

    def _where(self, mask: Any, value: Any) -> Self:
        column = self._like(self._ordinary().where(mask, _plain(value)))
        column._notice_text(column._items)
        return column

    def _pad_or_backfill(
        self, *, method: str, limit: int | None = None, limit_area: Any = None, copy: bool = True
    ) -> Self:
        ordinary, options = self._ordinary(), {"limit": limit} | ({"limit_area": limit_area} if limit_area else {})
        filled = self._like((ordinary.ffill if method in ("pad", "ffill") else ordinary.bfill)(**options))
        if not copy:
            self[:] = filled
        return filled

    # Operations that pandas does on the ordinary column

    def isna(self) -> Any:
        return pd.isna(np.asarray(self))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        # Series.astype has resolved `str` already, so only code that expects a numpy array passes it.
        if dtype is str:
            return np.array(self, str)
        dtype = pandas_dtype(dtype)
        if isinstance(dtype, SharedDtype):
            return dtype.construct_array_type()._from_sequence(self, dtype=dtype, copy=copy)
        if dtype == _OBJECT or (isinstance(dtype, np.dtype) and dtype.kind in "SU" and dtype.itemsize):
            return np.array(self, dtype) if copy else np.asarray(self, dtype)
        return _values(self._ordinary().astype(dtype))

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        return _values(self._ordinary().map(mapper, na_action=na_action))

    def factorize(self, use_na_sentinel: bool = True) -> Any:
        """The unique values are ordinary, since pandas can sort a mix of numbers and strings only in a numpy array."""
        return pd.factorize(_values(self._ordinary()), use_na_sentinel=use_na_sentinel)

    def _formatter(self, boxed: bool = False) -> Any:
        return None if boxed else repr  # Given none, a table formats the values as it does ordinary objects.

    def equals(self, other: Any) -> bool:
        return type(other) is type(self) and bool(self._ordinary().equals(other._ordinary()))

    def isin(self, values: Any) -> Any:
        return _values(self._ordinary().isin(values))

    def duplicated(self, keep: Any = "first") -> Any:
        return _values(self._ordinary().duplicated(keep))

    def value_counts(self, dropna: bool = True) -> Any:
        return self._ordinary().value_counts(dropna=dropna, sort=False)

    def shift(self, periods: int = 1, fill_value: Any = None) -> Self:
        options = {} if fill_value is None or fill_value is self.dtype.na_value else {"fill_value": fill_value}
        return self._like(self._ordinary().shift(periods, **options))

    def _explode(self) -> tuple[Any, Any]:
        exploded = self._ordinary().explode()
        return _values(exploded), np.bincount(exploded.index, minlength=len(self))

    def _mode(self, dropna: bool = True) -> Any:
        return _values(self._ordinary().mode(dropna))

    def _reduce(self, name: str, *, skipna: bool = True, keepdims: bool = False, **options: Any) -> Any:
        options = options if name == "count" else {"skipna": skipna, **options}
        result = getattr(self._ordinary(), name)(**options)
        if not keepdims:
            return result
        is_number = name in ("all", "any", "argmax", "argmin", "count")
        return np.array([result]) if is_number else np.fromiter([result], object)

    def _accumulate(self, name: str, *, skipna: bool = True, **options: Any) -> Any:
        return _values(getattr(self._ordinary(), name)(skipna=skipna, **options))

    def _groupby_op(self, *, how: str, **options: Any) -> Any:
        if how in ("first", "last"):
            return super()._groupby_op(how=how, **options)
        from pandas.core.groupby.ops import WrappedCythonOp

        operation = {"how": how, "has_dropped_na": options.pop("has_dropped_na")}
        if "kind" in WrappedCythonOp.__init__.__code__.co_varnames:  # Older versions take it as an argument.
            operation["kind"] = WrappedCythonOp.get_kind_from_how(how)
        options["comp_ids"] = options.pop("ids")
        return WrappedCythonOp(**operation).cython_operation(values=_values(self._ordinary()), axis=0, **options)

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow  # type: ignore[import-untyped]

        return pyarrow.array(self._ordinary(), type)

    def __getattr__(self, name: str) -> Any:
        """The `.str` accessor's methods and some of numpy's, on a temporary copy."""
        if name.startswith("_str_"):
            return getattr(self._ordinary().array, name)
        if name in _REDUCTIONS:
            return getattr(self._ordinary(), name)
        if name in _ARRAY_METHODS:
            return getattr(np.asarray(self), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _values(series: Any) -> Any:
    """A Series' own array, which the caller may write to."""
    values = series._values
    return values.copy() if isinstance(values, np.ndarray) else values


def _plain(value: Any) -> Any:
    return _values(value._ordinary()) if isinstance(value, SharedColumn) else value


def _operator(name: str) -> Callable[..., Any]:
    def method(self: SharedColumn, *operands: Any) -> Any:
        if any(isinstance(other, pd.Series | pd.DataFrame | pd.Index) for other in operands):
            return NotImplemented
        result = getattr(self._ordinary(), name)(*map(_plain, operands))
        return tuple(map(_values, result)) if isinstance(result, tuple) else _values(result)

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor")
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", *_BINARY, *(f"r{n}" for n in _BINARY)):
    setattr(SharedColumn, f"__{_name}__", _operator(f"__{_name}__"))


@stable
@register_extension_dtype
class SharedTextDtype(SharedDtype):
    """The dtype of a shared column whose values are all strings or missing."""

    name = "shared[str]"
    has_text = True

    @classmethod
    def construct_array_type(cls) -> Any:
        return SharedTextColumn


@stable
class SharedTextColumn(SharedColumn):
    dtype = SharedTextDtype()


def dtype_for(column: Any) -> SharedDtype:
    """The dtype that the shared form of this Series gets."""
    values = np.asarray(column.array, object)
    inferred = infer_dtype(values)
    dtype = SharedTextDtype() if inferred == "string" else SharedDtype()
    dtype.original = getattr(column.dtype, "original", column.dtype)
    dtype.base = _BASES.get(inferred)
    dtype.has_text = any(isinstance(value, str) for value in values)
    return dtype
