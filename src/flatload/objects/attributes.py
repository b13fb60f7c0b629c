"""What iterating does to the attributes of a sampler or stream, such as counting its passes or shuffling a list.

A pass can be made again in another process only if it starts from the same attributes. Only those that have changed are
saved, so that settings which were changed on purpose between two runs are left alone.
"""

import contextlib
import copy
import io
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flatload._signals import ordinary, suppress
from flatload.objects import plain_data, rngs, walk
from flatload.objects.digests import digest
from flatload.objects.plain_data import SCALARS
from flatload.objects.state import is_same_state, is_stateful, load_into, state_of
from flatload.objects.walk import ObjectNode, instance_dict

_DATA = (list, tuple, dict, deque, np.ndarray, np.generic, torch.Tensor)
_NEVER_PARTS = (*walk.CODE, torch.nn.Module, torch.Tensor)
_LONGEST_COPIED = 4096
_MISSING: Any = object()


@dataclass(frozen=True)
class _FirstValue:
    """It doesn't keep the value alive, which may be large and replaced in each epoch."""

    kind: type
    identity: int
    fingerprint: Any
    """None for an object that isn't data, of which only the identity is compared."""
    copy: Any
    """The value if it is a number or a short list, and otherwise None."""


def _parts_of(roots: Mapping[str, Any], avoid: Any) -> dict[str, Any]:
    """Return, by path, the roots and the objects that belong to them: nested iterables, and the stages of a pipeline.

    A sampler or stream may also refer to a trainer or a model, whose attributes aren't the loader's to change.
    """
    parts: dict[ObjectNode, None] = {}
    for node in walk.walk(roots, rngs.is_short, avoid=avoid).values():
        kind = type(node.value)
        if issubclass(kind, _NEVER_PARTS) or rngs.is_rng(node.value) or node.value is avoid:
            continue
        holders = [reference.holder for reference in node.references if reference.holder in parts]
        in_pipeline = any(type(holder.value) in (list, tuple) for holder in holders)
        if node.path in roots or in_pipeline or (holders and hasattr(kind, "__iter__")):
            parts[node] = None
    return {node.path: node.value for node in parts if type(node.value).__dictoffset__}


class AttributeTracker:
    """Remembers the attributes of some objects as they first were, and saves and restores what has changed since."""

    def __init__(self, roots: Mapping[str, Any], *, most_bytes: float = math.inf, avoid: Any = None) -> None:
        """An attribute that takes more than `most_bytes` is not saved. One that refers to `avoid` is not looked at."""
        self.parts = _parts_of(roots, avoid)
        self._most_bytes, self._avoid = most_bytes, avoid
        self._first = {(path, name): self._remember(value) for path, name, value in self._attributes()}
        self._last_seen: dict[tuple[str, str], Any] = {}
        self._parked: dict[tuple[str, str], Any] = {}
        """Loaded states that an object has put aside in an attribute, for its next pass."""

    def _attributes(self) -> list[tuple[str, str, Any]]:
        return [(path, *item) for path, part in self.parts.items() for item in list(instance_dict(part).items())]

    def _remember(self, value: Any) -> _FirstValue:
        is_short = type(value) is list and len(value) <= _LONGEST_COPIED and value is not self._avoid
        copied = value.copy() if is_short else value if type(value) in (int, float) else None
        return _FirstValue(type(value), id(value), self._fingerprint(value), copied)

    def _fingerprint(self, value: Any) -> Any:
        # A shared tensor is the training process's to change, as a stream's epoch may be. A GPU's can't be read here.
        is_foreign = issubclass(type(value), torch.Tensor) and not _is_private(value)
        if is_foreign or (value is self._avoid and value is not None):
            return None
        return digest(value, into_objects=False) if type(value) in SCALARS or issubclass(type(value), _DATA) else None

    def _default(self, path: str, name: str) -> Any:
        """Return the class's attribute of this name, if it is a number or the like."""
        value = next((vars(base)[name] for base in type(self.parts[path]).__mro__ if name in vars(base)), _MISSING)
        return value if type(value) in SCALARS else _MISSING

    def _first_value(self, path: str, name: str) -> _FirstValue:
        if (path, name) not in self._first:
            self._first[path, name] = self._remember(self._default(path, name))
        return self._first[path, name]

    def save(self) -> dict[str, Any]:
        """Return the changes as plain data. Call it between passes. Its "unsaved" lists the changes that it lacks."""
        self.forget_loads()
        changed: dict[tuple[str, str], Any] = {}
        unsaved, half_saved = [], set()
        for path, name, value in self._attributes():
            first = self._first_value(path, name)
            fingerprint = self._last_seen[path, name] = self._fingerprint(value)
            is_iterator = issubclass(type(value), Iterator)
            may_have_moved = is_iterator and not instance_dict(value)
            if rngs.is_rng(value) or not (may_have_moved or _has_changed(value, fingerprint, first)):
                continue
            if fingerprint is not None and (encoded := self._encode(value, first)):
                changed[path, name] = first.fingerprint, *encoded
                continue
            unsaved.append(f"{path}.{name}")
            if not is_iterator or isinstance(value, io.IOBase):
                half_saved.add(path)
        # A flag may say that a file has been opened, and would be a lie without the file.
        changed = {key: change for key, change in changed.items() if key[0] not in half_saved or "epoch" in key[1]}
        scalars = {
            (path, name): (value,) if _is_small(value) else ()
            for path, name, value in self._attributes()
            if is_stateful(self.parts[path])
        }
        return {"changed": changed, "scalars": scalars, "unsaved": unsaved}

    def _encode(self, value: Any, first: _FirstValue) -> tuple[str, Any] | None:
        if type(value) is first.kind and isinstance(value, dict | deque):
            value = dict(value) if isinstance(value, dict) else list(value)
        encoded = plain_data.encode(value, self._most_bytes)
        if encoded is None and type(first.copy) is type(value) is list and len(value) == len(first.copy):
            places = {id(item): place for place, item in enumerate(first.copy)}
            if all(id(item) in places for item in value):
                return "order", [places[id(item)] for item in value]
        return encoded

    def restore(self, saved: Mapping[str, Any] | None, root: Any = None, state: Any = None) -> None:
        """Put the attributes back as `save` found them. `state` is what `root.state_dict()` gave at that time."""
        self.forget_loads()
        if saved is None:  # There is only the state.
            load_into(root, None if _has_state(root, state) else state)
            return
        before = self._attributes()
        if state is not None and not _has_state(root, state):
            load_into(root, state)
            # Many objects keep a loaded state for their next pass, which the one that we are copying never did.
            for path, name, _ in self._assigned_since(before):
                for value in saved["scalars"].get((path, name), [self._default(path, name)]):
                    if value is not _MISSING:
                        instance_dict(self.parts[path])[name] = value
        for (path, name), (_, encoding, content) in saved["changed"].items():
            if path not in self.parts:
                continue
            if encoding != "order":
                self._put(path, name, plain_data.decode(encoding, content))
            elif type(items := self._first_value(path, name).copy) is list and len(items) == len(content):
                self._put(path, name, [items[place] for place in content])

    def _put(self, path: str, name: str, value: Any) -> None:
        attributes = instance_dict(self.parts[path])
        if not plain_data.overwrite(attributes.get(name), value):
            attributes[name] = value

    def rewind(self) -> Callable[[], None]:
        """Give numbers and short lists their first values again. Return a function that undoes whatever follows."""
        for path, name, _ in self._attributes():
            if (first := self._first_value(path, name)).copy is not None:
                self._put(path, name, copy.copy(first.copy))
        containers = [instance_dict(part) for part in self.parts.values()]
        containers += [value for *_, value in self._attributes() if type(value) in (list, dict, deque)]
        copies = [(container, container.copy()) for container in containers if container is not self._avoid]

        def undo() -> None:
            self._parked = {}
            for container, contents in copies:
                plain_data.overwrite(container, contents)

        return undo

    @contextlib.contextmanager
    def keeping_settings(self, *saves: Mapping[str, Any] | None, only_weights: bool = False) -> Iterator[None]:
        """Keep whatever the caller has set, as `set_epoch` may, while these saves are restored."""
        seen = {key: change[0] for saved in filter(None, saves) for key, change in saved["changed"].items()}
        kept = []
        for path, name, value in self._attributes():
            fingerprint = (self._last_seen if (path, name) in self._last_seen else seen).get((path, name))
            is_set = fingerprint is not None and self._fingerprint(value) not in (fingerprint, None)
            if is_set and (not only_weights or _is_weights(value)):
                kept.append((path, name, value))
                instance_dict(self.parts[path])[name] = value.clone() if torch.is_tensor(value) else copy.copy(value)
        try:
            yield
        finally:
            for path, name, value in kept:
                instance_dict(self.parts[path])[name] = value

    def load(self, root: Any, state: Any) -> None:
        """Call `load_state_dict` in the middle of a pass. `forget_loads` must be called before the next."""
        before = self._attributes()
        load_into(root, state)
        for path, name, earlier in self._assigned_since(before):
            value = instance_dict(self.parts[path])[name]
            if type(value) is dict and (earlier is None or (path, name) in self._parked):
                self._parked[path, name] = value

    def _assigned_since(self, before: list[tuple[str, str, Any]]) -> list[tuple[str, str, Any]]:
        """Return the attributes of stateful objects that have been assigned, each with its earlier value."""
        earlier = {(path, name): value for path, name, value in before}
        return [
            (path, name, earlier.get((path, name), self._default(path, name)))
            for path, name, value in self._attributes()
            if earlier.get((path, name), _MISSING) is not value and is_stateful(self.parts[path])
        ]

    def forget_loads(self) -> None:
        """Take a loaded state from any object that still holds it. A stream might start there again."""
        parked, self._parked = self._parked, {}
        for (path, name), state in parked.items():
            attributes = instance_dict(self.parts[path])
            with suppress(Exception):  # Its state_dict() is the user's code.
                if attributes.get(name, _MISSING) is state and state.keys() == self.parts[path].state_dict().keys():
                    attributes[name] = None


def _has_changed(value: Any, fingerprint: Any, first: _FirstValue) -> bool:
    if fingerprint != first.fingerprint or (fingerprint is None and id(value) != first.identity):
        return True
    return type(first.copy) is type(value) is list and not all(map(operator.is_, value, first.copy))


def _is_private(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_shared()


def _is_small(value: Any) -> bool:
    return type(value) in SCALARS and (type(value) is not str or len(value) <= _LONGEST_COPIED)


def _is_weights(value: Any) -> bool:
    """Whether it is an array of floats, which the training loop may update in place at any time."""
    return (
        value.is_floating_point() if torch.is_tensor(value) else type(value) is np.ndarray and value.dtype.kind == "f"
    )


def _has_state(root: Any, state: Any) -> bool:
    try:
        return is_same_state(state_of(root), state)
    except ordinary(Exception):  # It may have no state before its first pass.
        return False
