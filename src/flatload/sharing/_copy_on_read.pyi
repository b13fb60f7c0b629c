from typing import Any

def methods_for(builtin: type, /) -> dict[str, Any]:
    """The methods that make a subclass of list, tuple or dict copy the records that it is asked for."""

def start_lending(container: Any, subclass: type, /) -> None:
    """Change a container's type to a subclass with those methods. The container is never freed afterwards."""

def end_loans() -> int:
    """Put back the originals of the copies that are unchanged and idle. Returns how many copies remain."""

def can_copy(value: object, /) -> bool:
    """Whether an object is of a kind that is copied, provided that only one place refers to it."""

def take_ints(numbers: object, places: Any, out: Any, /) -> bool:
    """Put a list's ints at these places in `out`, without writing to the list or to them. Both arrays are of int64.

    Returns False if it is no real list, a place is negative or beyond it, or an item is no int that fits.
    """
