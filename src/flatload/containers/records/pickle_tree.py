"""Reading a pickle as a tree of plain data, without running any of the code that it names.

Where pickle would import a name, the tree has a subclass of `Call`. Where it would make an object, the tree has an
instance of that subclass. So an array, a path and a dataclass can all be taken apart, and made again as pickle would.
"""

import copyreg
import functools
import gc
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar, Self

from flatload._atoms import ATOMS

GlobalName = tuple[str, str]
"""A module, and a qualified name in it."""

NO_TREE: Any = object()

_DEEPEST = 16
_DTYPE = ("numpy", "dtype")


class Call:
    """An object as its pickle describes it."""

    __slots__ = ("args", "called", "state")
    name: ClassVar[GlobalName]
    loader: ClassVar["TreeLoader"]
    args: tuple[Any, ...]
    called: bool
    """True if the name is called with `args`, and False if only its `__new__` is."""
    state: Any

    def __new__(cls, *args: Any) -> Self:
        call = super().__new__(cls)
        call.args, call.called, call.state = args, False, None
        cls.loader.calls += 1
        return call

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a Call describes an object, and isn't one")


class TreeLoader:
    def __init__(self) -> None:
        self.calls = 0
        self._classes: dict[GlobalName, type[Call]] = {}

    def load(self, pickles: Sequence[bytes]) -> list[Any]:
        """Return each pickle's tree, or NO_TREE if making its parts one by one wouldn't give the same object."""
        # Pickle would cache our classes for a registered extension code, and hand them to everybody.
        if copyreg._extension_registry:  # type: ignore[attr-defined]
            return [NO_TREE] * len(pickles)
        self.calls = 0
        trees = list(map(self._load, pickles))
        return trees if _is_forest(trees, self.calls) else list(map(self._load_checked, pickles))

    def _load(self, data: bytes) -> Any:
        if pickle.STACK_GLOBAL not in data:
            return pickle.loads(data)
        try:
            return _TreeUnpickler(data, self).load()
        except (AttributeError, TypeError, pickle.UnpicklingError):  # It adds items to an object, or passes keywords.
            return NO_TREE

    def _load_checked(self, data: bytes) -> Any:
        self.calls = 0
        tree = self._load(data)
        return tree if _is_forest([tree], self.calls) else NO_TREE

    def class_for(self, name: GlobalName) -> type[Call]:
        if name not in self._classes:
            self._classes[name] = type("Call", (Call,), {"__slots__": (), "name": name, "loader": self})
        return self._classes[name]


class _TreeUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, loader: TreeLoader) -> None:
        super().__init__(io.BytesIO(data))
        self._loader = loader

    def find_class(self, module: str, name: str) -> type[Call]:
        return self._loader.class_for((module, name))


def _is_forest(level: list[Any], calls: int) -> bool:
    """Whether no part is reached twice, none is a set or the like, and all `calls` that were made are reached."""
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        kinds = set(map(type, level)) - ATOMS - {type}
        if not kinds:
            return calls == 0
        level = list(compress(level, map(kinds.__contains__, map(type, level))))
        if not kinds <= {list, dict}:
            if not all(kind in (list, dict, tuple) or issubclass(kind, Call) for kind in kinds):
                return False
            # Nobody can tell one empty tuple from two, or one dtype from two.
            dtypes = {id(part): part for part in level if getattr(part, "name", None) == _DTYPE}
            level = [part for part in level if part != () and id(part) not in dtypes]
            level += [dtype for key, dtype in dtypes.items() if key not in seen]
            calls -= sum([isinstance(part, Call) for part in level])
        expected = len(seen) + len(level)
        seen.update(map(id, level))
        if len(seen) < expected:
            return False
        level = gc.get_referents(*level)
    return False


def find_global(module: str, name: str) -> Any:
    """Look a name up afresh, as unpickling does: a notebook may have defined the class again."""
    found = sys.modules.get(module) or importlib.import_module(module)
    return functools.reduce(getattr, name.split("."), found) if "." in name else getattr(found, name)


def make_object(target: Any, called: bool, args: tuple[Any, ...], state: Any) -> Any:
    """Make what a `Call` describes, by the rules of the pickle protocol."""
    made = target(*args) if called else target.__new__(target, *args)
    if state is None:
        return made
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return made
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if attributes:
        made.__dict__.update(attributes)
    for name, value in slots.items() if slots else ():
        setattr(made, name, value)
    return made


class Unmade:
    """Pickles as the object that `make_object` would make of the same arguments, without making it."""

    def __init__(self, target: Any, called: bool, args: tuple[Any, ...], state: Any) -> None:
        self._target, self._called, self._args, self._state = target, called, args, state

    def __reduce__(self) -> tuple[Any, ...]:
        if self._called:
            return self._target, self._args, self._state
        return copyreg.__newobj__, (self._target, *self._args), self._state  # type: ignore[attr-defined]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pickle insists that the class which it is to make is the object's own."""
        return Unmade if self._called else self._target
