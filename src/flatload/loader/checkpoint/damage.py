"""Telling that a saved state has been damaged, before any of it is used.

A state carries a checksum of its plain data. That leaves out the user's own objects, and of a batch's indices it covers
only their number and the ends. States of earlier releases have none, so their shape is checked, and that their counts
agree.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from flatload._errors import BadValueError, printable
from flatload._signals import ordinary

_NONE = type(None)
# A shape is a type, a dict of shapes by key, a list of its items' one shape, a tuple of each item's, or `_Either`.


class _Either(tuple[Any, ...]):
    pass


def or_none(shape: Any) -> _Either:
    return _Either((_NONE, shape))


_GLOBALS = (
    (int, bytes, or_none(float)),
    {"bit_generator": str, "state": dict, "has_gauss": int, "gauss": float},
    bytes,
)
_SNAPSHOT = {
    "globals": or_none(_GLOBALS),
    "owned": dict,
    "begun": bool,
    "ended": bool,
    "dataset": object,
    "iterator": object,
}
_MARK = {"globals": _GLOBALS, "owned": dict, "epochs": dict}
_CHECKS = [(int, [(str, int)])]
_RNG_LOG = _Either((_NONE, {"seed": int}, {"exact from": int, "states": [[(int, object, object)]]}))
_ATTRIBUTES = {"changed": dict, "scalars": dict, "unsaved": list}
_THREADS_SLOT = {"snapshot": or_none(_SNAPSHOT), "count": int, "resumable": bool}
_SLOT = {**_THREADS_SLOT, "position": int, "indices": list, "checks": _CHECKS}
_SLOT["origin"] = or_none((int, or_none(_SNAPSHOT)))
_SEEDED = {"places": [int], "next place": int, "carry": object, "first undelivered": int, "draw size": int}
_CONTENT = {
    "loader": {"dataset kind": str, "num_workers": int, "worker_method": str}
    | dict.fromkeys(("batch_size", "num_replicas"), or_none(int)),
    "rank": int,
    "finished": bool,
    "delivered": int,
    "base_seed": or_none(int),
    "schedule": {
        "steps": int,
        "drawn": int,
        "exhausted": bool,
        "marks": [_MARK],
        "now": or_none({"owned": dict, "epochs": dict, "sampler": object, "iterator": object}),
        "origin": or_none({"attributes": _ATTRIBUTES, "sampler": object}),
        "end": or_none(_ATTRIBUTES),
        "checks": _CHECKS,
        "trials": [(int, _MARK)],
        "rngs": _RNG_LOG,
    },
    "pending": [(int, object)],
    "next_lane": int,
    "ended": [int],
    "lanes": [dict],
}
_SUMMED = (*_CONTENT, "dataset rngs", "dataset", "seeded", "read ahead")


def damaged(how: str) -> BadValueError:
    return BadValueError(
        f"This state is damaged: {printable(how)}. Load an earlier checkpoint, or load {{}} to start the epoch afresh."
    )


def _stand_in(value: Any) -> Any:
    """Other objects are the user's, and may rightly change as they are saved and loaded, as a tensor's device does."""
    return (zlib.crc32(value),) if type(value) is bytes else ()


_encode = json.JSONEncoder(default=_stand_in, check_circular=False, separators=(",", ":")).encode


def _text(value: Any) -> str:
    try:
        return _encode(value)
    except (TypeError, ordinary(ValueError)):  # It has a key that JSON doesn't allow, or an int too long to print.
        if isinstance(value, int):
            return hex(value)
        parts = value.items() if isinstance(value, dict) else value
        return f"[{','.join(map(_text, parts))}]"


def _ends(index: Any) -> Any:
    """The batches since a snapshot have most of a state's numbers. They are only read again, and that is checked."""
    return (len(index), index[:1], index[-1:]) if type(index) is list else index


def checksum(content: Mapping[str, Any]) -> int:
    """Saved states hold this number, so how it is computed can't change without a new format."""
    slots = [
        {**slot, "indices": list(map(_ends, slot["indices"]))} if type(slot.get("indices")) is list else slot
        for slot in content["lanes"]
    ]
    return zlib.crc32(",".join(_text(slots if key == "lanes" else content.get(key)) for key in _SUMMED).encode())


def require_shape(value: Any, shape: Any, path: str = "state") -> None:
    if fault := _fault(value, shape, path):
        raise damaged(fault)


def _fault(value: Any, shape: Any, path: str) -> str | None:
    if type(shape) is _Either:
        faults = [_fault(value, one, path) for one in shape]
        return faults[-1] if all(faults) else None
    kind: Any = shape if isinstance(shape, type) else Mapping if type(shape) is dict else list | tuple
    if not issubclass(type(value), kind):
        return f"{path} can't be a {type(value).__name__}"
    if isinstance(shape, type):
        return None
    parts = shape if type(shape) is dict else dict(enumerate(shape * len(value) if type(shape) is list else shape))
    if missing := [key for key in parts if type(shape) is dict and key not in value]:
        return f"{path} has lost its {', '.join(map(str, missing))}"
    if type(shape) is tuple and len(value) != len(shape):
        return f"{path} has {len(value)} parts, and not {len(shape)}"
    return next(filter(None, (_fault(value[key], part, f"{path}[{key!r}]") for key, part in parts.items())), None)


def require_whole(content: Mapping[str, Any]) -> None:
    """Raise unless the content of a state, in today's format, is as it was saved."""
    require_shape(content, _CONTENT)
    if "checksum" not in content:
        _require_consistent(content)
    elif content["checksum"] != checksum(content):
        raise damaged("its checksum shows that it has been changed since it was saved")


def _require_consistent(content: Mapping[str, Any]) -> None:
    loader, schedule, pending = content["loader"], content["schedule"], content["pending"]
    require_shape({"dataset rngs": {}, "read ahead": [], **content}, {"dataset rngs": dict, "read ahead": [_GLOBALS]})
    if content["base_seed"] is None and content["finished"]:  # It was saved before the first epoch.
        return
    require_shape(content["base_seed"], int, "its base seed")
    if len(schedule["marks"]) != min(schedule["steps"] + 1, 2):
        raise damaged("it has lost the RNG states that its sampler began with")
    if loader.get("seeding") == "sample":
        require_shape(content, {"seeded": _SEEDED})
        expected = len(content["seeded"]["places"])
    else:
        is_threaded = loader["num_workers"] and loader["worker_method"] == "thread"
        slot = _THREADS_SLOT if is_threaded else {**_SLOT, "restarts": [int]} if loader["num_workers"] else _SLOT
        require_shape(content, {"lanes": (slot,) * (1 if is_threaded else max(loader["num_workers"], 1))})
        # A task is also used up by a sampler's error, and by the end of a worker's stream.
        is_counted = schedule["steps"] == schedule["drawn"] + schedule["exhausted"] and not content["ended"]
        expected = schedule["drawn"] - content["delivered"] if is_counted else len(pending)
    if len(pending) != expected:
        raise damaged(f"{expected} batches were pending, but it lists {len(pending)}")
