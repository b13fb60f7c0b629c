"""Copy on read: a forked worker indexes its inherited containers without copying their pages.

`_copy_on_read.c` has the mechanism and the rules that keep it exact. Here a container gets the subclass that uses it.
"""

import decimal
import functools
import gc
import pathlib
import sysconfig
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

try:
    from flatload.sharing import _copy_on_read

    AVAILABLE = True
    _PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
    _copy_on_read.set_types(decimal.Decimal, decimal.Decimal.copy_negate, _PATHS)
except ImportError:
    AVAILABLE = False

IS_POSSIBLE = not sysconfig.get_config_var("Py_GIL_DISABLED")
"""Whether the extension can be built for this Python."""

_BUILTINS = (list, tuple, dict)
_KNOWN = (*_BUILTINS, defaultdict, OrderedDict, Counter)
_HOOKS = ("__getitem__", "get", "__contains__", "__init_subclass__", "__class__", "__getattribute__", "__del__")
_SAMPLED = 64
_SAMPLED_BYTES = 256 << 10
_LEAST_SLOTS = 256


class SlotIndex(NamedTuple):
    """Finds the slots that hold an object, in any of these containers."""

    holders: tuple[Any, ...] = ()
    table: object = None


def obstacle(container: Any) -> str | None:
    """Why this container can't copy its records on read, if it can't."""
    kind = type(container)
    if not AVAILABLE:
        return "flatload was installed without its C extension" if IS_POSSIBLE else "this Python is free-threaded"
    if not issubclass(kind, _BUILTINS):
        return f"a {kind.__name__} isn't read by index"
    if issubclass(kind, dict) and not _copy_on_read.KNOWN_PYTHON:
        return "this version of flatload doesn't know the dicts of so new a Python"
    if _is_namespace(container):
        return "it is the namespace of a module or class"
    own = [base for base in kind.__mro__[:-1] if base not in _KNOWN]
    if type(kind) is not type or any(name in vars(base) for base in own for name in _HOOKS):
        return f"{kind.__name__} reads its items in its own way"
    return None


def _is_namespace(container: Any) -> bool:
    """The interpreter keeps borrowed references to what these hold."""
    return issubclass(type(container), dict) and any(
        dict.__contains__(container, name) for name in ("__builtins__", "__module__")
    )


def use_tensor_layout(layout: tuple[Any, ...] | None) -> None:
    """Copy tensors too, given what `_torch.tensor_layout` returns."""
    if AVAILABLE and layout:
        _copy_on_read.set_tensor_layout(*layout)


class Sample(NamedTuple):
    container: Any
    positions: range

    @classmethod
    def of(cls, container: Any, length: int, size: int) -> "Sample":
        """Records that are spread evenly, by a step that is unlikely to follow a pattern. Of large ones, only a few."""
        count = min(max(_SAMPLED_BYTES * length // max(size, 1), 2), _SAMPLED)
        return cls(container, range(0, length, length // count | 1))


def find_holders(samples: list[Sample], nearby: Iterable[Any], *, everywhere: bool = True) -> tuple[Any, ...]:
    """All the containers that hold these records, or parts of them, if any has a second holder.

    They are looked for among those `nearby`, and with `everywhere` among all that the garbage collector knows.
    """
    places = ((container, position) for container, positions in samples for position in positions)
    if not (parts := [part for place in places for part in _copy_on_read.parts_held_elsewhere(*place)]):
        return ()
    found = _copy_on_read.find_holders(gc.get_objects, parts, _LEAST_SLOTS) if everywhere else []
    known = set(map(id, found))
    found += _copy_on_read.find_holders([one for one in nearby if id(one) not in known].copy, parts, 0)
    return tuple(one for one in found if not _is_namespace(one))


def size_of_index(holders: tuple[Any, ...]) -> int:
    """How many bytes `index_slots` needs."""
    return _copy_on_read.size_of_index(holders)


def index_slots(holders: tuple[Any, ...], size: int) -> SlotIndex:
    return SlotIndex(holders, _copy_on_read.index_slots(holders, size))


def passed_by_reference(sample: Sample, index: SlotIndex) -> tuple[list[Any], Counter[type | str]]:
    """What wouldn't be copied of these records, and why.

    A cause is the type of an object that can't be copied, "holders" if one of those isn't known, or "size".
    """
    tried = (_copy_on_read.passed_by_reference(sample.container, one, *index) for one in sample.positions)
    outcomes = list(filter(None, tried))
    return [passed for passed, _ in outcomes], Counter(cause for _, cause in outcomes)


def take_ints(numbers: Any, places: npt.NDArray[np.int64]) -> npt.NDArray[np.int64] | None:
    """Read a plain list's ints at these places, and copy none of its pages. None if they must be read one by one."""
    taken = np.empty_like(places)
    return (
        taken if AVAILABLE and numbers.__class__ is list and _copy_on_read.take_ints(numbers, places, taken) else None
    )


def size_of_slots(container: Any) -> int:
    """The bytes of a container's slots that `mirror_slots` could keep shared."""
    return _copy_on_read.size_of_slots(container)


def save_slots(container: Any, file: int) -> None:
    _copy_on_read.save_slots(container, file)


def mirror_slots(container: Any, file: int) -> None:
    """In a forked worker: give back the pages of the container's slots, by the file that `save_slots` wrote."""
    _copy_on_read.mirror_slots(container, file)


def use_index(index: SlotIndex) -> None:
    _copy_on_read.use_index(*index)


def start(container: Any, size: int = 0) -> None:
    """In a forked worker: have a container copy each record that it is asked for. `size` is its records' bytes."""
    kind: Any = type(container)
    _copy_on_read.start_lending(container, _subclass(kind), size)


def end_batch(samples: int) -> int:
    """Write back what was changed, and drop the copies that nothing holds. Returns how many records' copies remain."""
    return _copy_on_read.end_batch(samples)


class _LookAlike(type):
    """A class of this kind compares and hashes as its base, which also serves tables that are keyed by type."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or cls.__base__ is other

    def __hash__(cls) -> int:
        return hash(cls.__base__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__mro__[1])


@functools.cache
def _subclass(kind: Any) -> type:
    """A subclass that passes for `kind` wherever it can: only `type(container) is` tells them apart."""

    def reduce(self: Any, protocol: int) -> Any:
        make, arguments, *rest = kind.__reduce_ex__(self, max(protocol, 2))
        make, *arguments = (kind if part is subclass else part for part in (make, *arguments))
        return make, tuple(arguments), *rest

    builtin = next(builtin for builtin in _BUILTINS if issubclass(kind, builtin))
    methods = _copy_on_read.methods_for(builtin)
    namespace = {
        **{name: method for name, method in methods.items() if getattr(kind, name) is getattr(builtin, name)},
        "__slots__": (),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": property(lambda self: kind),
        "__new__": lambda cls, *args, **kwargs: kind.__new__(kind, *args, **kwargs),
        "__reduce_ex__": reduce,
    }
    subclass = _LookAlike(kind.__name__, (kind,), namespace)
    return subclass
