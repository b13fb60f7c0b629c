"""Kinds of record. A shape is a leaf's name, or a branch's name and three shapes."""

import dataclasses
import enum
import sys
from collections import OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import attrs
import numpy as np
import pydantic
import torch

from support.programs.tables import Table

LEAVES, BRANCHES = Table(), Table()
# torch sends a descriptor for each storage to a worker that isn't forked, and the fork server takes at most 256.
STORAGES = 64

Triple = namedtuple("Triple", "a b c")


class Split(enum.Enum):
    TRAIN, TEST = 1, 2


class Plain:
    def __init__(self, a, b, c):
        self.a, self.b, self.c = a, b, c


class Slotted:
    __slots__ = ("a", "b", "c", "extra")
    __init__ = Plain.__init__


@dataclasses.dataclass
class Fields:
    a: Any
    b: Any
    c: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: Any
    b: Any
    c: Any


@attrs.define
class Attrs:
    a: Any
    b: Any
    c: Any
    extra: Any = None


class Model(pydantic.BaseModel):
    a: Any
    b: Any
    c: Any
    extra: Any = None


class Source:
    """What several records may refer to."""

    def __init__(self, count, forked):
        self.forked, self.records, self.latest = forked, [], None
        self.common = [{"a": f"class {k}", "b": [k]} for k in range(7)]
        self.pixels = np.arange(4 * count, dtype=np.float32).reshape(count, 4)
        self.tensors = [torch.from_numpy(self.pixels[k::STORAGES].copy()) for k in range(STORAGES)]


def with_holes(j):
    """A set whose order depends on its history."""
    members = {j + 8 * k for k in range(9)}
    for k in range(2, 7):
        members.remove(j + 8 * k)
    return members


def graph(source, j):
    if not hasattr(torch.jit, "script"):  # PyG can't be imported without it.
        return {"x": (tensor if source.forked else tensor_view)(source, j)}
    from torch_geometric.data import Data

    return Data(x=(tensor if source.forked else tensor_view)(source, j), name=f"graph {j}")


def tensor(source, j):
    return torch.full((2, 3), float(j))


def tensor_view(source, j):
    return source.tensors[j % STORAGES][j // STORAGES]


def shared_by_two(source, j):
    if j % 2 == 0:
        source.latest = [f"pair {j}"]
    return source.latest


LEAVES.add("int", lambda source, j: 1000 + j, 3)
LEAVES.add("float", lambda source, j: j + 0.5, 2)
LEAVES.add("str", lambda source, j: f"images/train/{j:064d}.jpg", 5)
LEAVES.add("mixed", lambda source, j: (None, 2**70 + j, b"%d" % j, f"é{j}", True, Split.TEST, j * 1j)[j % 7], 2)
LEAVES.add("path", lambda source, j: Path(f"images/{j:07d}.jpg"), 2)
LEAVES.add("datetime", lambda source, j: datetime(2020, 1, 1, tzinfo=UTC if j % 2 else None) + timedelta(j % 999, j))
LEAVES.add("decimal", lambda source, j: Decimal(f"{j}.50"))
LEAVES.add("uuid", lambda source, j: UUID(int=2**100 + j))
LEAVES.add("scalar", lambda source, j: np.float32(j))
LEAVES.add("box", lambda source, j: [j * 0.5, j * 1.5], 3)
LEAVES.add("long_list", lambda source, j: list(range(j, j + 1100)), 0.6)
LEAVES.add("set", lambda source, j: with_holes(j))
LEAVES.add("tags", lambda source, j: {f"tag {j}", f"tag {j + 1}", "all"})
LEAVES.add("frozenset", lambda source, j: frozenset((j, j + 8, j + 16)), 0.5)
LEAVES.add("bytearray", lambda source, j: bytearray(b"%d" % j), 0.3)
LEAVES.add("array", lambda source, j: np.full((2, 3), j, np.float32, order="CF"[j % 2]), 2)
LEAVES.add("array_view", lambda source, j: source.pixels[j, :: 1 + j % 2], gives="pixels")
LEAVES.add("array_and_view", lambda source, j: (whole := np.full(4, j, np.float32), whole[1:]), 0.5)
LEAVES.add("tensor", tensor, 2, needs="fork", gives="tensors")
LEAVES.add("tensor_view", tensor_view, gives="tensors")
LEAVES.add("tensor_and_view", lambda source, j: (t := tensor(source, j), t.T[1:]), 0.5, needs="fork", gives="tensors")
LEAVES.add("from_numpy", lambda source, j: torch.from_numpy(source.pixels[j]), needs="fork", gives="tensors pixels")
LEAVES.add("graph", graph, gives="tensors slow_import")
LEAVES.add("common", lambda source, j: source.common[j % 7], needs="nested")
LEAVES.add("shared_by_two", shared_by_two)
LEAVES.add("link", lambda source, j: source.records[-1] if j % 4 else None, needs="nested")


def cycle(a, b, c):
    record = {"a": a, "b": b}
    record["c"] = [c, record]
    return record


BRANCHES.add("dict", lambda a, b, c: {"a": a, "b": b, "c": c}, 8)
BRANCHES.add("tuple", lambda *values: values, 2)
BRANCHES.add("list", lambda *values: list(values), 2)
BRANCHES.add("ordered", lambda a, b, c: OrderedDict(a=a, b=b, c=c), 0.5)
BRANCHES.add("defaultdict", lambda a, b, c: defaultdict(list, a=a, b=b, c=c), 0.5)
BRANCHES.add("deque", lambda *values: deque(values, 8), 0.3)
BRANCHES.add("namespace", lambda a, b, c: SimpleNamespace(a=a, b=b, c=c), 0.5)
BRANCHES.add("pydantic", lambda a, b, c: Model(a=a, b=b, c=c), 1.5)
BRANCHES.add("twice", lambda a, b, c: {"a": a, "b": b, "c": [c, a, b]})
BRANCHES.add("cycle", cycle, 0.5, gives="cycles")
for kind in (Triple, Plain, Slotted, Fields, Frozen, Attrs):
    BRANCHES.add(kind.__name__, kind)


def choose_shape(rng, traits, depth=0):
    if rng.random() > (0.85, 0.2, 0.1, 0)[depth]:
        return LEAVES.choose(rng, traits)
    traits.add("nested")
    return BRANCHES.choose(rng, traits), *(choose_shape(rng, traits, depth + 1) for _ in "abc")


def spell(shape):
    return shape if isinstance(shape, str) else f"{shape[0]}({', '.join(map(spell, shape[1:]))})"


def make_records(shape, count, forked):
    def maker(shape):
        if isinstance(shape, str):
            return LEAVES[shape].make
        branch, (a, b, c) = BRANCHES[shape[0]].make, map(maker, shape[1:])
        return lambda source, j: branch(a(source, j), b(source, j), c(source, j))

    source, make = Source(count, forked), maker(shape)
    for j in range(count):
        source.records.append(make(source, j))
    return source.records, source.pixels


SEQUENCES = (list, tuple, deque)
INSTANCES = (Plain, Slotted, Fields, Frozen, Attrs, Model, SimpleNamespace)
_ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
# A look-alike has the name of the builtin type, and compares equal to it.
_BUILTINS = {id(kind): kind.__name__ for kind in (list, tuple, dict)}
_ABSENT = "absent"


def named_parts(value):
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, SEQUENCES):
        return enumerate(value) if len(value) < 100 else ()
    if isinstance(value, INSTANCES):
        return [(name, getattr(value, name, _ABSENT)) for name in ("a", "b", "c", "extra")]
    return value.items() if type(value).__name__ == "Data" else ()


def parts(record):
    """A record and what is in it, nearest first."""
    found = [record]
    for part in found:
        yield part
        found += [new for _, new in named_parts(part) if type(new) not in _ATOMS and all(new is not x for x in found)]


def weigh(records):
    """About how many bytes one of these takes, how many tensors it has, and how many other objects."""
    found = {id(part): part for record in records for part in parts(record)}.values()
    members = [one for part in found if isinstance(part, (*SEQUENCES, set, frozenset)) for one in part]
    members += [one for part in found if not isinstance(part, SEQUENCES) for _, one in named_parts(part)]
    atoms = {id(one): one for one in members if type(one) in _ATOMS}.values()
    hidden = {"Tensor": 400, "Data": 800, "Model": 400, "PosixPath": 150, "Plain": 50, "Fields": 50, "UUID": 40}
    size = sum(sys.getsizeof(part) + hidden.get(type(part).__name__, 0) for part in (*found, *atoms))
    tensors = sum(isinstance(part, torch.Tensor) for part in found)
    return size / len(records) + 8, tensors / len(records), (len(found) + len(atoms) / 8) / len(records)


def describe(value, layout=True, seen=None):
    """A text that shows types, values, order, and which parts are the same object."""
    kind = type(value)
    if kind in _ATOMS:
        return repr(value)
    seen = {} if seen is None else seen
    if id(value) in seen:
        return f"<part {seen[id(value)][0]}>"
    seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        text = value.tolist(), value.dtype.str, layout and (value.strides, value.flags.writeable)
    elif isinstance(value, torch.Tensor):
        place = layout and (value.stride(), value.storage_offset(), value.requires_grad, getattr(value, "extra", None))
        text = value.tolist(), value.dtype, place
    elif isinstance(value, set | frozenset):
        text = list(value) if layout else sorted(value, key=repr)
    elif isinstance(value, list) and len(value) >= 100:
        text = len(value), value[:2], value[-2:]
    elif named := named_parts(value):
        text = ", ".join([f"{name}: {describe(part, layout, seen)}" for name, part in named])
        if isinstance(value, Model):
            text += f", set: {sorted(value.model_fields_set)}"
    else:
        text = repr(value)
    return f"{_BUILTINS.get(id(kind)) or f'{kind.__module__}.{kind.__name__}.'}({text})"
