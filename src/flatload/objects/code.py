"""What a dataset reaches through its code: the globals that its functions name, and its classes' attributes."""

import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

_NEVER_FOLLOWED = sys.stdlib_module_names | {"torch", "flatload"}
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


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
        names = dict.fromkeys(name for code in nested(function.__code__) for name in code.co_names)
        namespaces = [function.__globals__]
        for namespace in namespaces:  # `data.ROWS` names a module, and then one of its globals.
            module = namespace.get("__name__")
            for name in names if self._is_followed(module) else ():
                value = namespace.get(name)
                if type(value) is not types.ModuleType:
                    yield name if module == "__main__" else f"{module}.{name}", namespace, name, value
                elif all(vars(value) is not known for known in namespaces):
                    namespaces.append(vars(value))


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


def global_names(code: types.CodeType) -> Iterator[str]:
    """The names that code reads as globals. It is slower than `co_names`, which has those of attributes too."""
    return (one.argval for one in instructions(code) if one.opname == "LOAD_GLOBAL")


def _attributes(kind: type) -> Iterator[tuple[str, Any, Any, Any]]:
    for name, value in list(vars(kind).items()):
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        if type(value) is types.FunctionType or not str(name).startswith("__"):
            yield f"{kind.__name__}.{name}", None, None, value
