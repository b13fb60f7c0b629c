"""The shape that many records have in common: how to split them into columns, and how to read one from those.

A shape is a tree. `split` and `expression` both go through it in the same order, the one adding a chunk for each column
and the other taking each column in turn. The records are trees from `pickle_tree`.
"""

import pickle
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from operator import attrgetter, itemgetter, sub
from typing import Any

import numpy as np

from flatload._atoms import ATOMS
from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, ConstantColumn, NumberColumn, Reader
from flatload.containers.records.pickle_tree import Call, GlobalName, find_global

LENGTHS = "lengths"
"""The kind of a chunk that has the lengths of lists, as int64. Its column is their bounds, or their one length."""
_MOST_FIELDS = 256
_MOST_TEXT = 4 << 20
_LEAST_AFFIXES = 8  # Characters. Fewer wouldn't pay for marking the records that lack them.


class MisfitError(Exception):
    """The values at these positions don't have the shape."""

    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = set(positions)


class Shape(ABC):
    @abstractmethod
    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        """Append a chunk for each of this shape's columns, or raise MisfitError."""

    @abstractmethod
    def expression(self, code: "ReaderCode", row: str) -> str:
        """Python source for the value in the row that the variable `row` holds."""


class ReaderCode:
    """Compiles a shape's reader as one expression, which takes half the time of a function for each column.

    Keys and all other data are passed as variables, so nothing of the user's becomes source.
    """

    def __init__(self, columns: Iterable[Column], make_object: Callable[..., Any]) -> None:
        self.columns = iter(columns)
        self._variables: dict[str, Any] = {}
        self.make_object, self.find_global = self.variable(make_object), self.variable(find_global)

    def variable(self, value: Any) -> str:
        name = f"v{len(self._variables)}"
        self._variables[name] = value
        return name

    def item(self, column: Column, row: str) -> str:
        if isinstance(column, ConstantColumn):
            return self.variable(column.value)
        if isinstance(column, NumberColumn):
            return f"{self.variable(column.view())}[{row}]"
        assert isinstance(column, BlobColumn)
        data, starts, ends = map(self.variable, column.views())
        blob = f"{data}[{starts}[{row}]:{ends}[{row}]]"
        if column.kind == chunks.TEXT:
            return f"str({blob}, 'utf-8', 'surrogatepass')"
        return f"{self.variable(bytes if column.kind == chunks.BYTES else pickle.loads)}({blob})"

    def compile(self, shape: Shape, count: int) -> Reader:
        source = f"def read(i):\n i = {self.variable(range(count))}[i]\n return {shape.expression(self, 'i')}"
        exec(compile(source, "<flatload record reader>", "exec"), self._variables)
        reader: Reader = self._variables.pop("read")
        return reader


def _require(found: Iterable[Any], expected: Any) -> None:
    found = list(found)
    if found.count(expected) < len(found):
        raise MisfitError(position for position, one in enumerate(found) if one != expected)


@dataclass
class Nothing(Shape):
    """None, which needs no column."""

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(values, None)

    def expression(self, code: ReaderCode, row: str) -> str:
        return "None"


@dataclass
class Atom(Shape):
    """A bool, an int of up to 64 bits, a float, a string or bytes."""

    kind: type

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(type, values), self.kind)
        if self.kind in (str, bytes):
            _refuse_long_repeats(values)
        chunk = chunks.join(chunks.BYTES, values) if self.kind is bytes else chunks.encode(values, chunks.dumps_plain)
        if chunk.kind == chunks.PICKLED and values:
            _require((-(1 << 63) <= value < 1 << 63 for value in values), True)
        columns.append(chunk)

    def expression(self, code: ReaderCode, row: str) -> str:
        return code.item(next(code.columns), row)


def _refuse_long_repeats(values: list[Any]) -> None:
    """A pickle has a repeated string once, and a column would have it each time."""
    if sum(map(len, values)) > _MOST_TEXT:
        repeats = Counter(map(id, values))
        _require((repeats[id(value)] == 1 or len(value) < 2 for value in values), True)


@dataclass
class Affixed(Shape):
    """A string with a common prefix and suffix, such as a path's folder and extension. Only the rest is stored."""

    prefix: str
    suffix: str

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(type, values), str)
        _refuse_long_repeats(values)
        middles = [value.removeprefix(self.prefix).removesuffix(self.suffix) for value in values]
        _require(map(sub, map(len, values), map(len, middles)), len(self.prefix) + len(self.suffix))
        columns.append(chunks.encode(middles, chunks.dumps_plain))

    def expression(self, code: ReaderCode, row: str) -> str:
        parts = code.variable(self.prefix), code.item(next(code.columns), row), code.variable(self.suffix)
        return 'f"{' + "}{".join(parts) + '}"'


@dataclass
class Pickled(Shape):
    """Plain data of no one shape, such as a number that is often None."""

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        pickles = list(map(_pickle_if_plain, values))
        _require(map(bool, pickles), True)
        columns.append(chunks.join(chunks.PICKLED, pickles))

    def expression(self, code: ReaderCode, row: str) -> str:
        return code.item(next(code.columns), row)


def _pickle_if_plain(value: Any) -> bytes:
    try:
        return chunks.dumps_plain(value)
    except pickle.PicklingError:
        return b""


@dataclass
class Fields(Shape):
    """A dict with the same keys in the same order, or a list or tuple with a shape for each position."""

    kind: type
    fields: dict[Any, Shape]

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(type, values), self.kind)
        layout: Any = tuple if self.kind is dict else len
        _require(map(layout, values), layout(self.fields))
        misfits: set[int] = set()
        for key, field in self.fields.items():
            try:
                field.split(list(map(itemgetter(key), values)), columns)
            except MisfitError as misfit:
                misfits |= misfit.positions
        if misfits:
            raise MisfitError(misfits)

    def expression(self, code: ReaderCode, row: str) -> str:
        values = [field.expression(code, row) + "," for field in self.fields.values()]
        if self.kind is dict:
            return "{" + "".join(map("{}:{}".format, map(code.variable, self.fields), values)) + "}"
        return ("[{}]" if self.kind is list else "({})").format("".join(values))


@dataclass
class Items(Shape):
    """A list or tuple of any length, whose members have one shape."""

    kind: type
    member: Shape

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(type, values), self.kind)
        lengths = np.fromiter(map(len, values), "<i8", len(values))
        columns.append(ColumnChunk(LENGTHS, lengths.tobytes()))
        try:
            self.member.split(list(chain.from_iterable(values)), columns)
        except MisfitError as misfit:
            raise MisfitError(lengths.cumsum().searchsorted(list(misfit.positions), "right").tolist()) from None

    def expression(self, code: ReaderCode, row: str) -> str:
        bounds = next(code.columns)
        if isinstance(bounds, ConstantColumn):
            start, stop = f"{row}*{bounds.value}", f"({row}+1)*{bounds.value}"
        else:
            start, stop = code.item(bounds, row), code.item(bounds, f"{row}+1")
        column = next(code.columns) if isinstance(self.member, Atom) else None
        if isinstance(column, NumberColumn):
            members = f"{code.variable(column.view())}[{start}:{stop}].tolist()"
        elif isinstance(column, ConstantColumn):
            members = f"[{code.variable(column.value)}]*({stop}-{start})"
        else:
            inner = row + "i"
            member = self.member.expression(code, inner) if column is None else code.item(column, inner)
            members = f"[{member} for {inner} in range({start},{stop})]"
        return members if self.kind is list else f"tuple({members})"


@dataclass
class Global(Shape):
    """A class, a function or anything else that pickle saves by its name."""

    name: GlobalName

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(type, values), type)
        _require(map(attrgetter("name"), values), self.name)

    def expression(self, code: ReaderCode, row: str) -> str:
        return f"{code.find_global}({','.join(map(code.variable, self.name))})"


@dataclass
class Object(Shape):
    """Any other object: an array, a path, a named tuple, an instance of the user's class."""

    target: Global
    called: bool
    args: Shape
    state: Shape

    def split(self, values: list[Any], columns: list[ColumnChunk]) -> None:
        _require(map(_form, values), (Call, self.target.name, self.called))
        self.args.split(list(map(attrgetter("args"), values)), columns)
        self.state.split(list(map(attrgetter("state"), values)), columns)

    def expression(self, code: ReaderCode, row: str) -> str:
        target, args, state = (part.expression(code, row) for part in (self.target, self.args, self.state))
        return f"{code.make_object}({target},{self.called},{args},{state})"


def infer(records: Sequence[Any]) -> Shape:
    """The shape of the commonest kind of record in a sample. A part that varies in more than a few is `Pickled`."""
    records = _commonest(records)
    return _infer(records, tolerated=len(records) // 16)


def _form(value: Any) -> tuple[Any, ...]:
    """What values must have in common to share the top of a shape."""
    kind = type(value)
    if kind is dict:
        return dict, tuple(value)
    if kind is type:
        return type, value.name
    return (Call, value.name, value.called) if isinstance(value, Call) else (kind,)


def _commonest(values: Sequence[Any]) -> list[Any]:
    forms = list(map(_form, values))
    commonest = Counter(forms).most_common(1)[0][0]
    return [value for value, form in zip(values, forms, strict=True) if form == commonest]


def _infer(sample: list[Any], tolerated: int) -> Shape:
    if not sample:
        return Nothing()
    values = _commonest(sample)
    first, kind = values[0], type(values[0])
    if len(sample) - len(values) > tolerated:
        return Pickled()
    if kind is str:
        return _text(values)
    if kind in ATOMS:
        return Nothing() if first is None else Atom(kind)
    if kind is type:
        return Global(first.name)
    if isinstance(first, Call):
        args, state = (_infer(list(map(attrgetter(part), values)), tolerated) for part in ("args", "state"))
        return Object(Global(first.name), first.called, args, state)
    if kind is dict:
        plain = len(first) <= _MOST_FIELDS and set(map(type, first)) <= {str}  # The keys 1 and 1.0 would be equal.
        return _fields(dict, first, values, tolerated) if plain else Pickled()
    member = _infer(list(chain.from_iterable(values)), tolerated)
    if not isinstance(member, Pickled):
        return Items(kind, member)
    length, count = Counter(map(len, values)).most_common(1)[0]
    if length > _MOST_FIELDS or len(values) - count > tolerated:
        return Pickled()
    return _fields(kind, range(length), [value for value in values if len(value) == length], tolerated)


def _text(values: list[str]) -> Shape:
    if len(set(values)) == 1:
        return Atom(str)
    prefix = _common_prefix(values)
    suffix = _common_prefix([value[len(prefix) :][::-1] for value in values])[::-1]
    return Affixed(prefix, suffix) if len(prefix) + len(suffix) >= _LEAST_AFFIXES else Atom(str)


def _common_prefix(values: list[str]) -> str:
    """It ends at a separator, since digits that a whole sample shares may still differ in other records."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(min(values), max(values), strict=False))
    found = re.match(r"(?s).*[\W_]", "".join(character for character, _ in pairs))
    return found[0] if found else ""


def _fields(kind: type, keys: Iterable[Any], values: list[Any], tolerated: int) -> Fields:
    columns = {key: list(map(itemgetter(key), values)) for key in keys}
    # A record is odd if any of its fields is, so the fields that vary share the tolerance.
    tolerated //= max(sum(len(set(map(type, column))) > 1 for column in columns.values()), 1)
    return Fields(kind, {key: _infer(column, tolerated) for key, column in columns.items()})
