"""Comparing a dataset with what it was, and carrying what reading has changed to another copy of it.

A *place* is an attribute of the dataset or of an object that serves it, such as a transform, or a variable that their
code names. A library's other objects are left alone, since part of their state is native and couldn't follow.
"""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from flatload._lifetime import WeakKeys
from flatload._signals import suppress
from flatload._stable import defining_module
from flatload.objects import plain_data, plain_pickle, rngs, walk
from flatload.objects.code import instructions, is_foundation, is_the_programs, nested
from flatload.objects.fingerprints import (
    MOST_BYTES,
    PLAIN_CONTAINERS,
    SHORT,
    checksum,
    fingerprint,
    first_items,
    own_memory,
)
from flatload.objects.state import is_stateful
from flatload.objects.walk import ObjectNode

T = TypeVar("T")
Place = tuple[str, str]
"""The path of a holder, and a name in it. A variable is its own holder, and has no name."""

_OF_ANY_MODULE = vars(torch.nn.Module()).keys() - {"_buffers"}
_LINKS = (*PLAIN_CONTAINERS, types.FunctionType, types.MethodType, functools.partial)
_PLAIN_HOLDERS = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_TINY_BYTES, _MOST_PARTS = 1024, 128
_MISSING: Any = object()


class Change(NamedTuple):
    pickled: bytes | None
    """None if the value can't travel, because it has become large or isn't plain data."""
    is_in_place: bool = False
    """Whether it is still the first object, which others may refer to."""
    is_number: bool = False
    is_read: bool = True
    """Whether reading is known to have changed it. Otherwise the training loop may have."""
    first: bytes | None = None
    """The first value, pickled, if that was tiny."""


class _First(NamedTuple):
    fingerprint: Any
    identity: int
    pickled: bytes | None
    """The value itself isn't kept, since the dataset may fill it and then let it go."""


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
        self._names = WeakKeys[str]()
        """The datasets and transforms, with the paths that they first had. A change may only rearrange them."""
        self._too_large: dict[Place, int] = {}
        self._loose: set[str] = set()
        """The holders that may be the training loop's, such as a trainer. They count once reading changes them."""
        self._claimed: set[str] = set()
        self._read: set[Place] = set()
        """The places that reading has been seen to change."""
        self._eventful: set[Place] = set()
        """The places that have ever been seen changed."""
        self._announced = 0
        self.new_rngs: dict[Place, int] = {}
        """The id of the RNG at each place that didn't have it at first, as `changed` last found them."""
        self.settings: Collection[Place] = ()
        """The places that `put` is to leave alone, because the program has set them."""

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
            elif ways:
                with suppress(Exception):  # torch's loader never looks, so no object may end a run here.
                    if not _is_the_loops(value):
                        is_firm[node] = any(ways) and (type(value) in _LINKS or _is_part(value))
                        if is_first and _is_part(value) and type(value).__weakrefoffset__:
                            self._names[value] = node.path
                        self._follow(self._names.get(value) or node.path, value, is_firm=is_firm[node])
        self._loose = set() if self._is_alone else self._loose - self._claimed
        self._first = {place: one for place, one in self._first.items() if place[0] in self._holders or place in known}
        for place, value in self._values(loose_too=True):
            # A counter that reading has made may have counted already.
            if place[0] not in known and place not in known and (is_first or type(value) not in (int, float)):
                self._first[place] = _First(fingerprint(value), id(value), self._if_tiny(value))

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
        module = str(function.__module__).replace("__mp_main__", "__main__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found: list[Any] = [(f"{path}.<{name}>", name, types.CellType.cell_contents, cell) for name, cell in cells]
        all_names = {name for part in nested(code) for name in part.co_names}
        names = {name for name in all_names if _may_change(namespace.get(name, len))}
        found += [(f"{module}.{name}", name, namespace, name) for name in names if name in _uses(code)]
        defaults = (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items())
        found += [(f"{path}.<{at}>", "", [value], 0) for at, value in defaults]
        # Such as `config.step`, where `config` is one of the program's modules or functions.
        for name in all_names:
            if type(owner := namespace.get(name)) is types.ModuleType and is_the_programs(owner.__name__):
                prefix = owner.__name__
            elif type(owner) is types.FunctionType:
                prefix = f"{module}.{name}"
            else:
                continue
            named = (one for one in all_names if _may_change(vars(owner).get(one, len)))
            found += [(f"{prefix}.{one}", "", vars(owner), one) for one in named]
        for own_path, name, store, key in found:
            self._variables[own_path, ""] = store, key
            if _uses(code).get(name):
                self._claimed.add(own_path)
            self._loose.add(own_path)

    def _if_tiny(self, value: Any) -> bytes | None:
        with suppress(Exception):
            if type(value) not in PLAIN_CONTAINERS or (len(value) <= SHORT and _is_shallow(value)):
                return plain_pickle.dumps(_unwrapped(value), _TINY_BYTES, self._names)
        return None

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
        """Call a function that reads from the dataset, and note what it changes."""
        if self._is_alone:
            return read(*arguments)
        before = self._fingerprints()
        try:
            return read(*arguments)
        finally:
            self._claim({place for place, now in self._fingerprints().items() if now != before.get(place)})

    def _fingerprints(self) -> dict[Place, Any]:
        return {place: fingerprint(value) for place, value in self._values(loose_too=True)}

    def _claim(self, places: set[Place]) -> None:
        self._read |= places
        self._claimed |= {place[0] for place in places}
        self._loose -= self._claimed

    def changed(self) -> dict[Place, Any]:
        """Return the fingerprint of each place that isn't as it first was. RNGs are restored by other means."""
        changed, self.new_rngs = {}, {}
        for place, value in self._values():
            first = self._first.get(place)
            if rngs.is_rng(value):
                if first is None or first.identity != id(value):
                    self.new_rngs[place] = id(value)
                continue
            now = fingerprint(value)
            if first is None or now != first.fingerprint:
                changed[place] = now
        self._eventful.update(changed)
        return changed

    def take_news(self) -> bool:
        """Whether `changed` has met an RNG that the walk missed, or a place's first change since the last call."""
        before, self._announced = self._announced, len(self._eventful)
        return self._announced > before or any(rng not in (self._nodes or ()) for rng in self.new_rngs.values())

    def save(self, places: Collection[Place], most_bytes: int = MOST_BYTES) -> dict[Place, Change]:
        values = {place: self.value_at(place) for place in places}
        # Each travels apart, so two that hold the same container would no longer do so.
        parts = {place: _mutable_parts(value) for place, value in values.items() if len(values) > 1}
        holders = collections.Counter(part for own in parts.values() for part in own)
        apart = {place for place in values if all(holders[part] == 1 for part in parts.get(place, ()))}
        return {place: self._save(place, value, most_bytes * (place in apart)) for place, value in values.items()}

    def _save(self, place: Place, value: Any, most_bytes: int) -> Change:
        first, is_read = self._first.get(place, _First(None, 0, None)), self._is_alone or place in self._read
        is_in_place, pickled = id(value) == first.identity, None
        # ctypes gives a pointer as an int, which would mean nothing in another process.
        is_new = first.identity in (0, id(None))
        may_be_an_address = is_new and type(value) is int and value >= 1 << 22 and not value % 8
        may_travel = not may_be_an_address and not (is_in_place and callable(value))
        if may_travel and self._too_large.get(place, 0) < most_bytes:
            with suppress(Exception):
                try:
                    pickled = plain_pickle.dumps(_unwrapped(value) if is_in_place else value, most_bytes, self._names)
                except plain_pickle.TooLargeError:
                    self._too_large[place] = most_bytes  # It would cost as much to find that out each time.
        is_number = pickled is not None and issubclass(type(value), int | float | np.number) and type(value) is not bool
        return Change(pickled, is_in_place, is_number, is_read, first.pickled)

    def find_settings(self, saved: Mapping[Place, Change], *, is_between_epochs: bool, is_reused: bool) -> bool:
        """Before a restore in the training process, tell the places that are the program's to set from the others.

        One that reading wasn't seen to change may still be reading's, and change rarely. It is restored unless the
        program has given it another value. Between epochs, when programs set things, it takes a neighbour that is read.

        Returns:
            Whether any of the program's differs from its saved value.
        """
        self._claim({place for place, change in saved.items() if change.is_read})
        read_holders, settings = {place[0] for place in self._read}, self.changed().keys() | saved.keys()
        for place, change in saved.items():
            is_as_at_first = change.first is not None and self._if_tiny(self.value_at(place)) == change.first
            is_stale = is_reused and place[0] in read_holders and "epoch" not in place[1]
            if is_stale or (is_as_at_first and (place[0] in read_holders or not is_between_epochs)):
                settings.remove(place)
        self.settings = settings = settings - self._read
        return any(self.save([place])[place].pickled != saved[place].pickled for place in settings & saved.keys())

    def large_arrays(self, most_bytes: int) -> dict[Place, Any]:
        """Return a checksum of each array that is too large for a fingerprint. Beyond a total, no two are equal."""
        checksums: dict[Place, Any] = {}
        for place, value in self._values():
            if (array := own_memory(value)) is not None and array.nbytes > MOST_BYTES:
                most_bytes -= array.nbytes
                checksums[place] = checksum(array) if most_bytes >= 0 else object()
        return checksums

    def put(self, changes: Mapping[Place, Change], keep: Collection[Place]) -> None:
        """Make these changes and take back any others, as far as that can be done. The places in `keep` are left."""
        named, left = {path: value for value, path in self._names.items()}, {*keep, *self.settings}
        firsts = ((place, self._first[place]) for place in self.changed().keys() & self._first.keys())
        undone = {place: Change(first.pickled, id(self.value_at(place)) == first.identity) for place, first in firsts}
        for place, change in (undone | dict(changes)).items():
            if change.pickled is not None and place not in left:
                with suppress(KeyError):  # This dataset hasn't the transform that it names.
                    value, now = plain_pickle.loads(change.pickled, named), self.value_at(place)
                    if not (change.is_in_place and plain_data.overwrite(now, value)):
                        self.assign(place, value)

    def assign(self, place: Place, value: Any) -> None:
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
        return any(parameter.requires_grad for _, parameter in torch.nn.Module.named_parameters(value))
    return issubclass(type(value), DataLoader)


def _is_tracked(value: Any) -> bool:
    kind, module = type(value), defining_module(type(value))
    if issubclass(kind, walk.CODE) or rngs.is_rng(value):
        return False
    if kind in _PLAIN_HOLDERS or module == "argparse" or is_the_programs(module):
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


def _unwrapped(value: Any) -> Any:
    """A dict that is filled again keeps its own class, and a defaultdict its factory."""
    kind = type(value)
    is_subclass = issubclass(kind, dict) and kind not in PLAIN_CONTAINERS and dict.__len__(value) <= SHORT
    return dict(value) if is_subclass or kind is collections.defaultdict else value


def _is_shallow(container: Any) -> bool:
    """Pickling even the start of a long container inside it would copy its records' pages."""
    return all(type(item) not in PLAIN_CONTAINERS or len(item) <= SHORT for item in first_items(container, SHORT))


def _mutable_parts(value: Any) -> set[int]:
    """Return the ids of the containers that can be changed, among the first that a value holds."""
    found, waiting = set(), [value]
    for part in itertools.islice(waiting, _MOST_PARTS):
        if type(part) in PLAIN_CONTAINERS:
            found |= {id(part)} if type(part) not in (tuple, frozenset) else set()
            waiting += [item for item in first_items(part, SHORT) if type(item) in PLAIN_CONTAINERS]
    return found
