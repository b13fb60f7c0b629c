"""Turning a state's dataclasses into plain data, and plain data back into them, with a check of every annotation."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any

from flatload._errors import BadValueError, printable

# The keys that are spelled otherwise than their fields.
_KEYS = {"slots": "lanes", "next_slot": "next_lane", "took_from_queue": "took from a queue"}
_KEYS |= {name.replace(" ", "_"): name for name in ("read ahead", "dataset rngs", "next place", "first undelivered")}
_KEYS |= {"draw_size": "draw size", "spot_check": "spot check"}


def damaged(how: str) -> BadValueError:
    return BadValueError(
        f"This state is damaged: {printable(how)}. Load an earlier checkpoint, or load {{}} to start the epoch afresh."
    )


def to_plain(state: Any) -> dict[str, Any]:
    """Return a dataclass's fields by their keys. Dataclasses inside it are left as they are."""
    return {_KEYS.get(name, name): value for name, value in vars(state).items()}


@functools.cache
def _fields(kind: Any) -> list[tuple[str, str, Any, bool]]:
    """Return the name, key and type of each field of a dataclass or TypedDict, and whether it is required."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    optional = {field.name for field in fields if field.default is not field.default_factory}  # Or both are MISSING.
    hints = typing.get_type_hints(kind).items()
    return [(name, _KEYS.get(name, name), hint, name not in optional) for name, hint in hints]


def parse(value: Any, kind: Any, path: str = "state") -> Any:
    """Return a value with dataclasses where its type has them, or raise if it hasn't that type."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        if value is None and types.NoneType in parts:
            return None
        *others, last = (part for part in parts if part is not types.NoneType)
        has_keys = (one for one in others if isinstance(value, Mapping) and one.__required_keys__ <= value.keys())
        return parse(value, next(has_keys, last), path)
    is_record = dataclasses.is_dataclass(kind) or typing.is_typeddict(kind)
    if not issubclass(type(value), Mapping if is_record else list | tuple if origin in (list, tuple) else origin):
        raise damaged(f"{path} can't be a {type(value).__name__}")
    if is_record:
        if missing := [key for _, key, _, is_required in _fields(kind) if is_required and key not in value]:
            raise damaged(f"{path} has lost its {', '.join(missing)}")
        present = ((name, key, hint) for name, key, hint, _ in _fields(kind) if key in value)
        fields = {name: parse(value[key], hint, f"{path}[{key!r}]") for name, key, hint in present}
        return value if typing.is_typeddict(kind) else kind(**fields)
    if origin not in (list, tuple) or parts in ((Any,), (Any, ...)):
        return value
    if origin is tuple and len(value) != len(parts):
        raise damaged(f"{path} has {len(value)} parts, and not {len(parts)}")
    items = [parse(item, parts[place % len(parts)], f"{path}[{place}]") for place, item in enumerate(value)]
    return items if dataclasses.is_dataclass(parts[0]) else value
