from typing import Any

def holds_instance(holder: Any, kinds: tuple[type, ...], /) -> bool:
    """Whether an object refers directly to one of these kinds. For a class, only its own attributes count."""

def holds_any(holder: Any, objects: list[Any], /) -> bool:
    """Whether it refers to one of these objects, or to something that does."""

def outline_of(holders: list[Any], kinds: tuple[type, ...], /) -> int:
    """A hash of which objects these refer to, and where, other than numbers, strings and None.

    An object of one of these kinds is told from any other that has had the same address.
    """

def may_lead_to(container: Any, kinds: tuple[type, ...], whole: int, sample: int, /) -> bool:
    """False only if the items lead to none of these kinds, other than through code, a set or a long sequence.

    Of a container with more than `whole` items, it looks at `sample` that are evenly spaced, or at so many at each end.
    """
