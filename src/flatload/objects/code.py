"""What a dataset reaches through its code: the globals that its functions name, and its classes' attributes."""

import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from flatload._atoms import ATOMS

_NEVER_FOLLOWED = sys.stdlib_module_names | {"torch", "flatload"}
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_GLOBAL_SHIFTS = {
    number: int(name == "LOAD_GLOBAL") for name, number in dis.opmap.items() if "GLOBAL" in name or name == "LOAD_NAME"
}
"""The operations on a global, each with the bits of its argument that aren't part of the name's number."""


class CodeFollower:
    """Follows the program's own code, and with `into_packages` that of any package that defines one of its datasets."""

    def __init__(self, *, into_packages: bool) -> None:
        self._into_packages = into_packages
        self._packages: set[str] = set()
        self._classes: set[int] = set()

    def children(self, value: Any) -> Iterator[tuple[str, Any, Any, Any]]:
        """For each object that this one's code names: its path, the dict that has it or None, its key, and itself."""
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._named_by(value)
        elif id(owner := value if issubclass(kind, type) else kind) not in self._classes:
            self._classes.add(id(owner))
            if self._into_packages and Dataset in owner.__mro__:
                self._packages.add(package_of(owner.__module__))
            for base in owner.__mro__:
                if self._is_followed(base.__module__):
                    yield from _attributes(base)

    def _is_followed(self, module: Any) -> bool:
        return is_the_programs(module) or package_of(module) in self._packages - _NEVER_FOLLOWED

    def _named_by(self, function: types.FunctionType) -> Iterator[tuple[str, Any, Any, Any]]:
        code, namespaces = function.__code__, [function.__globals__]
        names = dict.fromkeys(name for part in nested(code) for name in part.co_names)
        for depth, namespace in enumerate(namespaces):  # `data.ROWS` names a module, and then one of its globals.
            module, read_there = namespace.get("__name__"), _attribute_names if depth else _global_names
            for name in names if self._is_followed(module) else ():
                if type(value := namespace.get(name)) is types.ModuleType:
                    if all(vars(value) is not known for known in namespaces[1:]):
                        namespaces.append(vars(value))
                # A name that is unset, or has a mere number or text, shows where something may come to be.
                elif type(value) in ATOMS or name in read_there(code):
                    yield name if module == "__main__" else f"{module}.{name}", namespace, name, value


def is_foundation(module: Any) -> bool:
    """Whether a module is part of Python, torch or the like, which keep nothing of a dataset's."""
    return package_of(module) in _NEVER_FOLLOWED


def is_the_programs(module: Any) -> bool:
    """Whether a module is the program's own, and not a library's."""
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return not is_foundation(module) and not any(folder in str(file) for folder in _INSTALLED)


@functools.lru_cache(maxsize=1024)
def is_within(module: str, packages: tuple[str, ...]) -> bool:
    """Whether a module is one of these, or inside one. A name that only begins alike doesn't count."""
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield some code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested(constant)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (one for part in nested(code) for one in dis.get_instructions(part))


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """The names that code uses as globals. `co_names` has those of attributes too, and `dis` is many times slower."""
    names, high = set(), 0
    for part in nested(code):
        for operation, low in zip(part.co_code[::2], part.co_code[1::2], strict=True):
            if operation in _GLOBAL_SHIFTS:
                names.add(part.co_names[(high | low) >> _GLOBAL_SHIFTS[operation]])
            high = (high | low) << 8 if operation == dis.EXTENDED_ARG else 0
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def _attribute_names(code: types.CodeType) -> frozenset[str]:
    """The names that code may look up in a module: those of attributes, unless they are plainly `self`'s."""
    steps = itertools.pairwise(one for one in instructions(code) if one.opcode != dis.EXTENDED_ARG)
    return frozenset(
        one.argval
        for last, one in steps
        if one.opcode in dis.hasname and one.opcode not in _GLOBAL_SHIFTS and not _loads_self(last)
    )


def _loads_self(step: dis.Instruction) -> bool:
    """One instruction may load two variables."""
    return step.opcode in dis.haslocal and "LOAD" in step.opname and step.argrepr.rpartition(" ")[2] == "self"


def _attributes(kind: type) -> Iterator[tuple[str, Any, Any, Any]]:
    for name, value in list(vars(kind).items()):
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        if type(value) is types.FunctionType or not str(name).startswith("__"):
            yield f"{kind.__name__}.{name}", None, None, value
