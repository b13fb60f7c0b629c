"""One walk over the objects that a dataset holds, with every place that refers to each.

It reads instance dicts, slots and builtin containers directly, and so runs none of the user's properties.
"""

import contextlib
import enum
import functools
import logging
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from flatload._atoms import ATOMS
from flatload._signals import suppress
from flatload._stable import defining_module
from flatload.objects.code import CodeFollower, is_within

CONTAINERS = (list, tuple, dict, set, frozenset)
BASES = (*CONTAINERS, deque)
CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum)
"""What pickle saves by name, and so is no part of any record."""

_OPAQUE = (type, types.ModuleType, torch.Tensor, np.ndarray, np.generic, logging.Logger, enum.Enum, set, frozenset)
# Their insides are their own business, and partly read by C code.
_OPAQUE_PACKAGES = (
    "flatload.containers",
    "flatload.distributed",
    "flatload.ipc",
    "flatload.packing",
    "flatload.sharing",
    "flatload.cache.handle",
    "flatload.cache.array",
    "pandas",
    "threading",
)
# A dataset may refer to the whole program, through a trainer or a callback.
MOST_NODES = 100_000


@dataclass(eq=False)
class ObjectNode:
    value: Any
    path: str
    """The shortest way to it, such as `dataset.coco.anns`."""
    references: list["ObjectReference"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ObjectReference:
    """A place that refers to an object."""

    holder: ObjectNode
    label: str
    store: Any
    """The dict, list or tuple that has it at `key`, a slot's descriptor, or None if it can't be assigned."""
    key: Any = None


def walk(
    roots: Mapping[str, Any],
    enter: Callable[[ObjectNode], bool],
    *,
    avoid: Any = None,
    through_code: bool = False,
    into_packages: bool = True,
    containers: tuple[type, ...] = CONTAINERS,
    most: float = MOST_NODES,
) -> dict[int, ObjectNode]:
    """Every object reached from the roots, by id, nearest first, up to about `most` of them.

    `enter` says which of the `containers` to look inside. With `through_code`, globals and class attributes are reached
    too, after all that the roots hold themselves.
    """
    nodes: dict[int, ObjectNode] = {}
    for name, root in roots.items():
        if type(root) not in ATOMS:
            nodes.setdefault(id(root), ObjectNode(root, name))
    queue = deque(nodes.values())
    code, code_queue = CodeFollower(into_packages=into_packages), deque[ObjectNode]()
    while (queue or code_queue) and len(nodes) < most:
        if queue:
            holder = queue.popleft()
            prefix, children = holder.path, _children(holder, enter, containers)
            if through_code:
                code_queue.append(holder)
        else:
            holder = code_queue.popleft()
            prefix, children = "", code.children(holder.value)
        for label, store, key, value in children:
            if type(value) in ATOMS or value is avoid:
                continue
            node = nodes.get(id(value))
            if node is None:
                node = nodes[id(value)] = ObjectNode(value, prefix + label)
                queue.append(node)
            node.references.append(ObjectReference(holder, label, store, key))
    return nodes


def children_of(nodes: Iterable[ObjectNode]) -> dict[ObjectNode, list[tuple[str, ObjectNode]]]:
    """For each node that holds any of these: the label and the node of each."""
    children: dict[ObjectNode, list[tuple[str, ObjectNode]]] = {}
    for node in nodes:
        for reference in node.references:
            children.setdefault(reference.holder, []).append((reference.label, node))
    return children


def _children(
    node: ObjectNode, enter: Callable[[ObjectNode], bool], containers: tuple[type, ...]
) -> Iterator[tuple[str, Any, Any, Any]]:
    value, kind = node.value, type(node.value)
    if issubclass(kind, containers) and enter(node):
        if issubclass(kind, dict):
            for position, (key, item) in enumerate(list(dict.items(value))):
                if type(item) not in ATOMS:
                    yield f"[{key!r}]" if type(key) in ATOMS else f"[<key {position}>]", value, key, item
        elif issubclass(kind, list | tuple):
            items = values_of(value)
            yield from ((f"[{i}]", value, i, item) for i, item in enumerate(items) if type(item) not in ATOMS)
        elif issubclass(kind, deque | np.ndarray):
            items = list(values_of(value))
            yield from ((f"[{i}]", None, None, item) for i, item in enumerate(items) if type(item) not in ATOMS)
    if kind in CONTAINERS or issubclass(kind, _OPAQUE) or is_within(defining_module(kind), _OPAQUE_PACKAGES):
        return
    for name in _FIXED.get(kind, ()):
        yield f".{name}", None, None, getattr(value, name)
    if kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield f".<{name}>", types.CellType.cell_contents, cell, cell.cell_contents
    attributes = instance_dict(value)
    for name, item in list(attributes.items()):
        yield f".{name}", attributes, name, item
    for name, slot in slots(kind):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            yield f".{name}", slot, value, slot.__get__(value)


_FIXED: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
}


def base_of(value: Any) -> Any:
    """Return the builtin container that a value is an instance of, or None. Its methods run no code of a subclass."""
    return next((base for base in BASES if issubclass(type(value), base)), None)


def length_of(container: Any) -> int:
    return int(base.__len__(container) if (base := base_of(container)) else container.size)


def values_of(container: Any) -> Iterable[Any]:
    """Return the items of a container or an array, or a dict's values."""
    if (base := base_of(container)) is None:
        return np.asarray(container).flat
    if base is dict:
        return container.values() if type(container) is OrderedDict else dict.values(container)
    return base.__iter__(container)  # type: ignore[no-any-return]


def instance_dict(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def slots(kind: type) -> list[tuple[str, Any]]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in declaring for member in vars(base).items())
    return [(name, member) for name, member in members if type(member) is types.MemberDescriptorType]


def namespaces(nodes: Mapping[int, ObjectNode]) -> dict[str, dict[str, Any]]:
    """The globals of the modules that define these objects' classes and functions, by module name."""
    found: dict[str, dict[str, Any]] = {}
    kinds = {type(node.value) for node in nodes.values()}
    for name in {base.__module__ for kind in kinds for base in kind.__mro__}:
        if name != "builtins" and name in sys.modules:
            found[name] = vars(sys.modules[name])
    for node in nodes.values():
        if type(node.value) is types.FunctionType:
            found[str(node.value.__module__)] = node.value.__globals__
    # A spawned process has the main module under another name.
    return {"__main__" if name == "__mp_main__" else name: namespace for name, namespace in found.items()}


def replaceable(node: ObjectNode) -> bool:
    """Whether every place that refers to the object can be given another one."""
    return bool(node.references) and all(
        _rebuildable(reference.holder) if isinstance(reference.store, tuple) else reference.store is not None
        for reference in node.references
    )


def _rebuildable(node: ObjectNode) -> bool:
    kind = type(node.value)
    return (kind is tuple or (hasattr(kind, "_make") and not instance_dict(node.value))) and replaceable(node)


def replace(node: ObjectNode, value: Any) -> None:
    """Put `value` wherever the node's object was. A tuple that held it is rebuilt, and replaced in its turn."""
    node.value = value
    for reference in node.references:
        if isinstance(reference.store, tuple):
            old = reference.holder.value
            items = (*old[: reference.key], value, *old[reference.key + 1 :])
            replace(reference.holder, items if type(old) is tuple else old._make(items))
        else:
            assign(reference.store, reference.key, value)


def assign(store: Any, key: Any, value: Any) -> None:
    """Write past any `__setattr__` or `__setitem__` of the user's, as a frozen dataclass needs."""
    if isinstance(store, dict):
        dict.__setitem__(store, key, value)
    elif isinstance(store, list):
        list.__setitem__(store, key, value)
    else:
        store.__set__(key, value)
