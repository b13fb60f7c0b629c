from collections.abc import Callable
from typing import Any

KNOWN_PYTHON: bool
"""Whether the layouts of this version's dicts, sets and instances are known."""

def set_types(decimal: type, negate: Callable[..., Any], constants: tuple[type, ...], /) -> None:
    """Name Decimal with a method that copies one, and the classes in which whatever changes is only a cache."""

def set_tensor_layout(*layout: Any) -> None: ...

# In the training process. A position in a dict counts the entries that were deleted too.

def parts_held_elsewhere(container: Any, position: int, /) -> list[Any]:
    """The parts of a record, itself included, that could be copied if their other holders were known."""

def find_holders(get_candidates: Callable[[], list[Any]], objects: list[Any], least_slots: int, /) -> list[Any]:
    """The lists, tuples and dicts among the candidates that hold one of the objects, directly or in a group."""

def size_of_index(holders: tuple[Any, ...], /) -> int: ...
def index_slots(holders: tuple[Any, ...], size: int, /) -> object:
    """A table of this many bytes, of the slots whose objects have several holders. None if it can't be made."""

def passed_by_reference(
    container: Any, position: int, holders: tuple[Any, ...], table: object, /
) -> tuple[Any, type | str] | None:
    """What a read would pass by reference, and why: a type that can't be copied, "holders" or "size"."""

def size_of_slots(container: Any, /) -> int: ...
def save_slots(container: Any, file: int, /) -> None: ...

# In a forked worker.

def use_index(holders: tuple[Any, ...], table: object, /) -> None: ...
def mirror_slots(container: Any, file: int, /) -> None: ...
def methods_for(builtin: type, /) -> dict[str, Any]:
    """The methods that make a subclass of list, tuple or dict copy the records that it is asked for."""

def start_lending(container: Any, subclass: type, size: int, /) -> None:
    """Change a container's type to a subclass with those methods. The container is never freed afterwards."""

def end_batch(samples: int, /) -> int:
    """End the loans whose copies nothing holds. Returns how many remain."""

def take_ints(numbers: object, places: Any, out: Any, /) -> bool:
    """Put a list's ints at these places in `out`, without writing to the list or to them. Both arrays are of int64.

    Returns False if it is no real list, a place is negative or beyond it, or an item is no int that fits.
    """
