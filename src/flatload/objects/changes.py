"""Comparing a dataset with what it was, and carrying what reading has changed to another copy of it.

A *place* is an attribute of the dataset or of an object that serves it, such as a transform, or a variable that their
code names. A library's other objects are left alone, since part of their state is native and couldn't follow.
"""

import collections
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from flatload._atoms import ATOMS
from flatload._signals import ordinary, suppress
from flatload._stable import defining_module
from flatload.objects import plain_data, plain_pickle, rngs, walk
from flatload.objects.code import instructions, is_foundation, is_the_programs, nested
from flatload.objects.fingerprints import MOST_BYTES, PLAIN_CONTAINERS, SHORT, checksum, fingerprint, own_memory
from flatload.objects.state import is_stateful
from flatload.objects.walk import ObjectNode

T = TypeVar("T")
Place = tuple[str, str]
"""The path of a holder, and a name in it. A variable is its own holder, and has no name."""

_OF_ANY_MODULE = vars(torch.nn.Module()).keys() - {"_buffers"}
_LINKS = (*PLAIN_CONTAINERS, types.FunctionType, types.MethodType, functools.partial)
_MISSING: Any = object()


class Change(NamedTuple):
    pickled: bytes | None
    """None if the value can't travel, because it has become large or isn't plain data."""
    is_in_place: bool = False
    """Whether it is still the first object, which others may refer to."""
    is_number: bool = False
    first: Any = None
    """The first value, if that was a number or the like."""


class _First(NamedTuple):
    fingerprint: Any
    identity: int
    value: Any
    copy: Any
    """These two are kept only for an atom, a transform or a short container."""


def name_of(place: Place) -> str:
    return ".".join(filter(None, place)).removeprefix("loader.")


class ChangeTracker:
    """With `is_alone`, no training loop runs in this process, so whatever changes has been changed by reading."""

    def __init__(self, *, is_alone: bool) -> None:
        self._is_alone = is_alone
        self._nodes: Mapping[int, ObjectNode] | None = None
        self._holders: dict[str, Any] = {}
        self._variables: dict[Place, tuple[Any, Any]] = {}
        """Slots, cells and globals, as `walk.assign` takes them."""
        self._first: dict[Place, _First] = {}
        self._named: dict[str, Any] = {}
        """The datasets and transforms, by the paths that they first had. A change may only rearrange them."""
        self._names: dict[int, str] = {}
        self._too_large: dict[Place, int] = {}
        self._loose: set[str] = set()
        """The holders that may be the training loop's, such as a trainer. They count once reading changes them."""
        self._claimed: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return self._nodes is not None

    def follow(self, nodes: Mapping[int, ObjectNode]) -> None:
        """Track the objects that a walk has reached. Any that are new after the first call were made by reading."""
        if nodes is self._nodes:
            return
        is_first, known = self._nodes is None, {*self._holders, *self._variables}
        self._nodes, self._holders, self._variables, self._loose = nodes, {}, {}, set()
        is_firm: dict[ObjectNode, bool] = {}
        for node in nodes.values():
            value, ways = node.value, [is_firm[one.holder] for one in node.references if one.holder in is_firm]
            if not node.references:
                is_firm[node] = True
            elif ways and not _is_the_loops(value):
                is_firm[node] = any(ways) and (type(value) in _LINKS or _is_part(value))
                if is_first and _is_part(value):
                    self._named[node.path], self._names[id(value)] = value, node.path
                self._follow(self._names.get(id(value), node.path), value, is_firm=is_firm[node])
        self._loose = set() if self._is_alone else self._loose - self._claimed
        self._first = {place: one for place, one in self._first.items() if place[0] in self._holders or place in known}
        for place, value in self._values(loose_too=True):
            # A counter that reading has made may have counted already.
            if place[0] not in known and place not in known and (is_first or type(value) not in (int, float)):
                self._first[place] = self._remember(value)

    def _follow(self, path: str, value: Any, *, is_firm: bool) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            if is_the_programs(value.__module__):
                self._follow_code(path, value)
        elif _is_tracked(value) and self._holders.setdefault(path, value) is value:
            self._variables |= {(path, name): (slot, value) for name, slot in walk.slots(kind)}
            classes = {f"<{base.__qualname__}>": base for base in kind.__mro__ if is_the_programs(base.__module__)}
            self._holders |= classes
            self._loose |= set() if is_firm else {path, *classes}

    def _follow_code(self, path: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        module = function.__module__.replace("__mp_main__", "__main__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found: list[Any] = [(f"{path}.<{name}>", name, types.CellType.cell_contents, cell) for name, cell in cells]
        names = {name for part in nested(code) for name in part.co_names if _may_change(namespace.get(name, len))}
        found += [(f"{module}.{name}", name, namespace, name) for name in names if name in _uses(code)]
        found += [(f"{path}.<{at}>", "", [value], 0) for at, value in enumerate(function.__defaults__ or ())]
        for own_path, name, store, key in found:
            self._variables[own_path, ""] = store, key
            if _uses(code).get(name):
                self._claimed.add(own_path)
            self._loose.add(own_path)

    def _remember(self, value: Any) -> _First:
        copy = value if callable(value) else _copy(value)
        return _First(fingerprint(value), id(value), _MISSING if copy is _MISSING else value, copy)

    def _values(self, *, loose_too: bool = False) -> Iterator[tuple[Place, Any]]:
        left_out = () if loose_too else self._loose
        for path, holder in self._holders.items():
            is_module = issubclass(type(holder), torch.nn.Module)
            for name, value in () if path in left_out else list(_attributes(holder).items()):
                if type(name) is str and not (is_module and name in _OF_ANY_MODULE) and not name.startswith("__"):
                    yield (path, name), value
        for place in self._variables:
            if place[0] not in left_out and (value := self.value_at(place)) is not _MISSING:
                yield place, value

    def value_at(self, place: Place) -> Any:
        if place not in self._variables:
            return _attributes(self._holders.get(place[0])).get(place[1], _MISSING)
        store, key = self._variables[place]
        with suppress(AttributeError, KeyError, ValueError):  # The slot or cell is empty.
            return store[key] if type(store) in (dict, list) else store.__get__(key)
        return _MISSING

    def holder_at(self, place: Place) -> Any:
        return self._holders.get(place[0])

    def watch(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call a function that reads from the dataset, and claim the holders that it changes."""
        if not self._loose:
            return read(*arguments)
        before = self._loose_fingerprints()
        try:
            return read(*arguments)
        finally:
            after = self._loose_fingerprints()
            self._claim({place[0] for place in after if after[place] != before.get(place)})

    def _loose_fingerprints(self) -> dict[Place, Any]:
        return {place: fingerprint(value) for place, value in self._values(loose_too=True) if place[0] in self._loose}

    def _claim(self, paths: set[str]) -> None:
        self._claimed |= paths
        self._loose -= paths

    def changed(self) -> dict[Place, Any]:
        """Return the fingerprint of each place that isn't as it first was. RNGs are restored by other means."""
        prints = ((place, fingerprint(value)) for place, value in self._values() if not rngs.is_rng(value))
        return {place: now for place, now in prints if place not in self._first or now != self._first[place][0]}

    def save(self, places: Collection[Place], most_bytes: int = MOST_BYTES) -> dict[Place, Change]:
        return {place: self._save(place, self.value_at(place), most_bytes) for place in places}

    def _save(self, place: Place, value: Any, most_bytes: int) -> Change:
        first = self._first.get(place, _First(None, 0, None, None))
        is_in_place, is_number = id(value) == first.identity, issubclass(type(value), int | float | np.number)
        # ctypes gives a pointer as an int, which would mean nothing in another process.
        may_be_an_address = first.value is None and type(value) is int and value >= 1 << 22 and not value % 8
        if self._too_large.get(place, 0) >= most_bytes or may_be_an_address or (is_in_place and callable(value)):
            return Change(None)
        if is_in_place and type(value) is collections.defaultdict:  # It keeps its own factory.
            value = dict(value)
        try:
            pickled = plain_pickle.dumps(value, most_bytes, self._names)
        except plain_pickle.TooLargeError:
            self._too_large[place] = most_bytes  # It would cost as much to find that out each time.
            return Change(None)
        except ordinary(Exception):
            return Change(None)
        was = first.value if type(first.value) in plain_data.SCALARS else None
        return Change(pickled, is_in_place, is_number and type(value) is not bool, was)

    def large_arrays(self, most_bytes: int) -> dict[Place, Any]:
        """Return a checksum of each array that is too large for a fingerprint. Beyond a total, no two are equal."""
        checksums: dict[Place, Any] = {}
        for place, value in self._values():
            is_large = type(value) in (np.ndarray, torch.Tensor) and value.nbytes > MOST_BYTES
            if is_large and (array := own_memory(value)) is not None:
                most_bytes -= array.nbytes
                checksums[place] = checksum(array) if most_bytes >= 0 else object()
        return checksums

    def put(self, changes: Mapping[Place, Change], keep: Collection[Place]) -> None:
        """Make these changes and take back any others, as far as that can be done. The places in `keep` are left."""
        self._claim({place[0] for place in changes})
        for place in self.changed().keys() - changes.keys() - set(keep):
            if (first := self._first.get(place)) and first.value is not _MISSING:
                _refill(first.value, first.copy)
                self._assign(place, first.value)
        for place, change in changes.items():
            if change.pickled is not None and place not in keep:
                with suppress(KeyError):  # This dataset hasn't the transform that it names.
                    value, now = plain_pickle.loads(change.pickled, self._named), self.value_at(place)
                    if not (change.is_in_place and now is not _MISSING and _refill(now, value)):
                        self._assign(place, value)

    def _assign(self, place: Place, value: Any) -> None:
        if place in self._variables:
            walk.assign(*self._variables[place], value)
        elif issubclass(type(holder := self._holders.get(place[0])), type):
            type.__setattr__(holder, place[1], value)
        elif holder is not None:
            walk.instance_dict(holder)[place[1]] = value


def _attributes(holder: Any) -> Mapping[str, Any]:
    return vars(holder) if issubclass(type(holder), type) else walk.instance_dict(holder)


def _is_part(value: Any) -> bool:
    """Whether an object is a dataset or a transform."""
    kind = type(value)
    return kind not in PLAIN_CONTAINERS and (
        issubclass(kind, Dataset) or callable(value) or (hasattr(kind, "__getitem__") and _is_tracked(value))
    )


def _is_the_loops(value: Any) -> bool:
    if issubclass(type(value), torch.nn.Module):
        return any(parameter.requires_grad for parameter in value.parameters())
    return issubclass(type(value), DataLoader)


def _is_tracked(value: Any) -> bool:
    kind, module = type(value), defining_module(type(value))
    if issubclass(kind, walk.CODE) or rngs.is_rng(value):
        return False
    if kind is types.SimpleNamespace or is_the_programs(module):
        return True
    # A library's own state_dict() is taken to have all that it needs.
    return (issubclass(kind, Dataset) or callable(value)) and not is_foundation(module) and not _saves_itself(value)


def _saves_itself(value: Any) -> bool:
    return is_stateful(value) and not issubclass(type(value), torch.nn.Module)


def _may_change(value: Any) -> bool:
    return not issubclass(type(value), walk.CODE)


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> dict[str, bool]:
    """Return the globals and enclosing variables that some code names, and whether it assigns to each."""
    uses: dict[str, bool] = {}
    for step in instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF"):
            uses[step.argval] = uses.get(step.argval, False) or step.opname != "LOAD_GLOBAL"
    return uses


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, np.number | np.bool_):
        return value
    if kind in (np.ndarray, torch.Tensor) and value.nbytes <= 8 * SHORT and own_memory(value) is not None:
        return value.copy() if kind is np.ndarray else value.detach().clone()
    if kind not in PLAIN_CONTAINERS or len(value) > SHORT:
        return _MISSING
    return value if kind in (tuple, frozenset) else value.copy()


def _refill(container: Any, contents: Any) -> bool:
    """Give a container other contents, so that whatever else refers to it sees them. False if it can't be."""
    if container is contents:
        return True
    if isinstance(container, set | dict) and type(container) is type(contents):
        container.clear()
        container.update(contents)
        return True
    return plain_data.overwrite(container, contents)
