"""Saving whatever a sampler yields as plain data, which `torch.load(weights_only=True)` opens, and getting it back.

Numbers, text, arrays and builtin containers of them are saved as `to_portable` saves them. Any other index becomes
`{_INDEX: (classes, tree)}`, and each part of the tree that isn't plain is `{_PART: (kind, content...)}`.

A state may come from anywhere, so it can't name a function, import a module or call a class. An instance is made empty
and given its fields. Its methods do run once the dataset has it, so `check` admits only the loader's own packages.
"""

import datetime
import enum
import functools
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload._errors import BadValueError, FlatloadError, printable
from flatload._signals import ordinary, suppress
from flatload.ipc.pickler import is_dense
from flatload.objects.code import is_foundation, package_of
from flatload.objects.state import from_portable, is_plain_array, to_portable
from flatload.objects.walk import ObjectNode, instance_dict, slots, walk

_INDEX, _PART, _UNSAVED = "flatload.index", "flatload.part", "flatload.unsaved"
_SIMPLE = ATOMS - {bytes, complex}  # weights_only refuses empty bytes, and some versions any complex number.
_BASES = (object, tuple, list, dict, set, frozenset, str, int, float)
"""The builtin classes whose subclasses can be rebuilt."""
_HEAP_TYPE = 1 << 9
_SAMPLED = 100
_MOST_WALKS = 100


class _UnsavableError(Exception):
    """Its argument is the name of the class that can't be saved."""


def _array_of_objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _moment(value: Any) -> tuple[Any, ...]:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:  # Its text has only the offset.
        raise _UnsavableError(type(value.tzinfo).__name__)
    return (value.isoformat(),)


def _text(value: Any) -> tuple[Any, ...]:
    return (str(value),)


def _items(value: Any) -> tuple[Any, ...]:
    return (list(value.items() if isinstance(value, dict) else value),)


# For each class of values: a function that gives a value's parts, and one that makes it from those.
_VALUES: dict[type, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    **{kind: (_items, kind) for kind in (dict, OrderedDict, set, frozenset, torch.Size)},
    **{kind: (_text, kind) for kind in (type(Path()), PurePosixPath, PureWindowsPath, Decimal, Fraction, UUID)},
    **{kind: (lambda value: (value.start, value.stop, value.step), kind) for kind in (range, slice)},
    **{kind: (lambda value: (value.hex(),), kind.fromhex) for kind in (bytes, bytearray)},
    **{kind: (_moment, kind.fromisoformat) for kind in (datetime.datetime, datetime.time)},
    datetime.date: (_text, datetime.date.fromisoformat),
    datetime.timedelta: (lambda value: (value.days, value.seconds, value.microseconds), datetime.timedelta),
    complex: (lambda value: (value.real, value.imag), complex),
    deque: (lambda value: (list(value), value.maxlen), deque),
    types.EllipsisType: (lambda value: (), lambda: ...),
    types.SimpleNamespace: (lambda value: (vars(value),), lambda fields: types.SimpleNamespace(**fields)),
    np.ndarray: (lambda value: (value.shape, list(value.flat)), _array_of_objects),
    np.random.SeedSequence: (lambda value: (value.state,), lambda state: np.random.SeedSequence(**state)),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _VALUES.items()}


def encode(index: Any) -> Any:
    """Return a plain copy of an index. If there can't be one, return a note that `decode` refuses."""
    encoder = _Encoder()
    try:
        tree = encoder.encode(index)
    except _UnsavableError as error:
        return {_UNSAVED: str(error)}
    except ordinary(Exception):  # It may hold itself, for one.
        return {_UNSAVED: type(index).__name__}
    names = tuple((kind.__module__, kind.__qualname__) for kind in encoder.classes)
    return tree if encoder.is_plain else {_INDEX: (names, tree)}


def why_unsaved(saved: Any) -> str | None:
    """Return why a result of `encode` isn't an index, or None if it is."""
    if type(saved) is not dict or _UNSAVED not in saved:
        return None
    return (
        f"The sampler's indices hold a {printable(str(saved[_UNSAVED]))}, which a state can't hold as plain data. So "
        f"the loader can't resume from this state. Have the sampler yield numbers, text, arrays, or instances of "
        f"ordinary Python classes that hold those."
    )


def decode(saved: Any) -> Any:
    if reason := why_unsaved(saved):
        raise FlatloadError(f"{reason} To start the epoch afresh, load {{}} in place of the state.")
    if type(saved) is not dict or _INDEX not in saved:
        return from_portable(saved)
    names, tree = saved[_INDEX]
    return _Decoder([_find(*name) for name in names]).decode(tree)


class _Encoder:
    def __init__(self) -> None:
        self.classes: dict[type, int] = {}
        self.is_plain = True
        self._instances: dict[int, tuple[int, Any]] = {}
        """By id: each one's number, and itself so that the id stays its own. Instances may refer to one another."""

    def _part(self, *content: Any) -> dict[str, Any]:
        self.is_plain = False
        return {_PART: content}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SIMPLE or (kind is bytes and value):
            return value
        if kind in (list, tuple):
            return kind(value if set(map(type, value)) <= _SIMPLE else map(self.encode, value))
        if kind is dict and all(type(key) is int or (type(key) is str and "flatload." not in key) for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if is_plain_array(value):
            return to_portable(value)
        if kind is torch.Tensor:  # A view would be saved with the whole permutation that it is a part of.
            return value.detach().clone(memory_format=torch.contiguous_format) if is_dense(value) else value.clone()
        if kind in _VALUES and (kind is not np.ndarray or value.dtype == object):
            return self._part(kind.__name__, *map(self.encode, _VALUES[kind][0](value)))
        if isinstance(value, enum.Enum):
            which = value._value_ if isinstance(value, enum.Flag) else value._name_
            return self._part("member", self._number(kind), which)
        return self._instance(value, kind)

    def _number(self, kind: type) -> int:
        return self.classes.setdefault(kind, len(self.classes))

    def _instance(self, value: Any, kind: type) -> Any:
        if id(value) in self._instances:
            return self._part("again", self._instances[id(value)][0])
        if (base := _base_of(kind)) is None:
            raise _UnsavableError(kind.__name__)
        content = None if base is object else self.encode(_content(value, base))
        self._instances[id(value)] = len(self._instances), value
        in_slots = {}
        for name, slot in slots(kind):
            with suppress(AttributeError):  # The slot is empty.
                in_slots[name] = slot.__get__(value)
        fields = self.encode(dict(instance_dict(value))), self.encode(in_slots)
        return self._part("instance", self._number(kind), content, *fields)


def _content(value: Any, base: Any) -> Any:
    """Return what an instance holds as one of its builtin base, past any methods of its own class."""
    if base in (str, int, float):
        return base.__getnewargs__(value)[0]
    return list(dict.items(value) if base is dict else base.__iter__(value))


@functools.lru_cache(maxsize=256)
def _base_of(kind: type) -> Any:
    """Return the builtin class that an instance is made from, or None unless its fields are all that it adds."""
    has_finalizer = any("__del__" in vars(base) for base in kind.__mro__)
    if has_finalizer or is_foundation(kind.__module__) or issubclass(kind, enum.Enum):
        return None
    for base in kind.__mro__:
        if not base.__flags__ & _HEAP_TYPE or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            break
    return base if base in _BASES else None


class _Decoder:
    def __init__(self, classes: list[Any]) -> None:
        self._classes = classes
        self._instances: list[Any] = []

    def decode(self, tree: Any) -> Any:
        if type(tree) in (list, tuple):
            return type(tree)(map(self.decode, tree))
        if type(tree) is not dict or any(type(key) is str and "flatload." in key for key in tree if key != _PART):
            return from_portable(tree)
        if _PART not in tree:
            return {key: self.decode(item) for key, item in tree.items()}
        name, *content = tree[_PART]
        if name == "instance":
            return self._instance(*content)
        if name == "again":
            return self._instances[content[0]]
        if name == "member":
            kind = self._classes[content[0]]
            return kind(content[1]) if issubclass(kind, enum.Flag) else kind._member_map_[content[1]]
        return _MAKERS[name](*map(self.decode, content))

    def _instance(self, number: int, content: Any, attributes: Any, in_slots: Any) -> Any:
        kind, content = self._classes[number], self.decode(content)
        if (base := _base_of(kind)) is None:
            raise _refusal(kind.__module__, kind.__qualname__, "can't be made from its fields")
        value = object.__new__(kind) if base is object else base.__new__(kind, content)
        if base in (list, dict, set):
            base.__init__(value, content)
        self._instances.append(value)
        instance_dict(value).update(self.decode(attributes))
        members = dict(slots(kind))
        for name, item in self.decode(in_slots).items():
            members[name].__set__(value, item)
        return value


def _refusal(module: str, name: str, why: str, remedy: str = "") -> BadValueError:
    return BadValueError(
        f"This state's indices are of the class {printable(f'{module}.{name}')}, which {why}. {remedy}To start the "
        f"epoch afresh, load {{}} in place of the state."
    )


@functools.cache
def _find(module: str, name: str) -> type:
    found: Any = sys.modules.get(module)
    for part in name.split("."):  # A module's `__getattr__` may import.
        found = (vars(found) if isinstance(found, type) else instance_dict(found)).get(part)
    if not isinstance(found, type):  # It may be defined in a function, and then the latest is taken.
        named = [kind for kind in _subclasses(object) if kind.__qualname__ == name and kind.__module__ == module]
        if not named:
            raise _refusal(module, name, "this program hasn't defined", "Import it before loading the state. ")
        found = named[-1]
    return found  # type: ignore[no-any-return]


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        if subclass.__base__ is kind:
            yield subclass
            yield from _subclasses(subclass)


def check(content: Any, roots: dict[str, Any], avoid: Any) -> None:
    """Raise unless each class that is named anywhere in some plain data is from a package that the roots use."""
    _find.cache_clear()
    kinds = {_find(*name) for name in _names_in(content)}
    if not (kinds := {kind for kind in kinds if not issubclass(kind, enum.Enum)}):
        return
    for package in _packages(roots, avoid):
        if not (kinds := {kind for kind in kinds if package_of(kind.__module__) != package}):
            return
    kind, remedy = kinds.pop(), "If the sampler does yield it, give the sampler an attribute that holds the class. "
    raise _refusal(kind.__module__, kind.__qualname__, "isn't from a package that the sampler uses", remedy)


def _names_in(content: Any) -> Iterator[tuple[str, str]]:
    waiting, seen = [content], set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) is dict and _INDEX in value:
            yield from value[_INDEX][0]
        elif isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            waiting += () if set(map(type, items)) <= ATOMS else items


def _packages(roots: dict[str, Any], avoid: Any) -> Iterator[str]:
    """Yield those of the objects and classes that the roots hold or name. Of a long container only the start counts."""
    waiting: list[Any] = [roots]

    def enter(node: ObjectNode) -> bool:
        if is_long := len(node.value) > _SAMPLED:
            items = dict.values(node.value) if isinstance(node.value, dict) else node.value
            waiting.append({"items": list(itertools.islice(items, _SAMPLED))})
        return not is_long

    for some in itertools.islice(waiting, _MOST_WALKS):
        nodes = walk(some, enter, avoid=avoid, through_code=True, containers=(list, tuple, dict, deque)).values()
        kinds = {node.value if issubclass(type(node.value), type) else type(node.value) for node in nodes}
        functions = (node.value for node in nodes if type(node.value) is types.FunctionType)
        definitions = itertools.chain(functions, *(kind.__mro__ for kind in kinds))
        yield from {package_of(definition.__module__) for definition in definitions}
