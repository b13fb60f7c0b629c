from typing import Any

def methods_for(builtin: type, /) -> dict[str, Any]:
    """The methods that make a subclass of list, tuple or dict copy the records that it is asked for."""

def start_lending(container: Any, subclass: type, /) -> None:
    """Change a container's type to a subclass with those methods. The container is never freed afterwards."""

def end_loans() -> int:
    """Put back the originals of the copies that are unchanged and idle. Returns how many copies remain."""

def can_copy(value: object, /) -> bool:
    """Whether an object is of a kind that is copied, provided that only one place refers to it."""
