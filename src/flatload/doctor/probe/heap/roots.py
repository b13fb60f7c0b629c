"""The roots of a heap snapshot: the loader's arguments, the program's globals and running functions' variables."""

import functools
import os
import site
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from flatload._atoms import ATOMS
from flatload.objects.code import package_of
from flatload.objects.walk import CONTAINERS, instance_dict

Roots = dict[tuple[str, str], Any]
"""Objects by scope and name."""

CACHED_FUNCTION: Any = type(functools.lru_cache(len))

_OURS = f"{PurePath(__file__).parents[3]}{os.sep}"
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), _OURS, "<frozen")
# Packages to skip. They have tens of thousands of globals, and hold none of the program's data or (shells) all of it.
_IGNORED = sys.stdlib_module_names | {"torch", "numpy", "sympy", "mpmath", "flatload", "typing_extensions", "psutil"}
_SHELLS = frozenset({"IPython", "ipykernel", "_pytest", "pluggy", "tornado", "zmq", "traitlets"})
_STORES = (list, dict, set, deque, CACHED_FUNCTION)
_REGISTRIES = frozenset({list, dict, set, deque, OrderedDict, defaultdict})
_SIZED: tuple[Any, ...] = (*CONTAINERS, deque)
_MOST_LIBRARY_STORES = 40
_OPTIMIZED = 1


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in file


def _stack(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _function(code: types.CodeType) -> str:
    return code.co_qualname.rpartition("<locals>.")[2] + "()"


def call_site() -> str:
    """Describe the innermost running line of the user's code, or failing that of a library other than torch."""
    frames = [frame for frame in _stack(sys._getframe()) if package_of(frame.f_globals.get("__name__")) not in _IGNORED]
    for frame in [frame for frame in frames if not is_installed(frame.f_code.co_filename)] or frames:
        code = frame.f_code
        function = "" if code.co_name == "<module>" else f" in {_function(code)}"
        return f"{os.path.basename(code.co_filename)}:{frame.f_lineno}{function}"
    return "an unknown place"


def variables(raised_in: types.FrameType | None = None) -> tuple[Roots, Roots]:
    """Return the local variables of all running functions, outermost first: the program's own, and libraries'.

    After an uncaught exception, the frame that it was raised in takes the place of this thread's.
    """
    own: Roots = {}
    others: Roots = {}
    # Skip this frame: held in its own variable it would form a cycle, and keep everything found here alive.
    for top in (sys._current_frames() | {threading.get_ident(): raised_in or sys._getframe(1)}).values():
        for frame in reversed(list(_stack(top))):
            code, package = frame.f_code, package_of(frame.f_globals.get("__name__"))
            installed = is_installed(code.co_filename)
            if code.co_flags & _OPTIMIZED and not (installed and (package in _IGNORED or package in _SHELLS)):
                scope = f"{_function(code)} in {f'{package}/' * installed}{os.path.basename(code.co_filename)}"
                (others if installed else own).update(((scope, name), value) for name, value in _locals(frame).items())
    return own, others


def _locals(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame caches this dict, which would keep old values alive, so clear it. But not if the
    # function holds it as `locals()`, which shows as an extra reference, or if a debugger is active, since its hook
    # writes the dict back into the variables.
    traced = frame.f_trace or threading.getprofile()
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and not traced:
        snapshot.clear()
    return copy


class ModuleGlobals:
    """The module globals worth inspecting. A worker inherits this list, so that it needn't touch every module."""

    def __init__(self) -> None:
        self._known = 0
        self._own: dict[str, dict[str, Any]] = {}
        self._seen: set[str] = set()
        self._stores: dict[tuple[str, str], tuple[Mapping[str, Any], int]] = {}

    @property
    def listed(self) -> bool:
        return self._known > 0

    def refresh(self) -> None:
        self._own["__main__"] = instance_dict(sys.modules.get("__main__"))
        if len(sys.modules) == self._known:
            return
        self._known = len(sys.modules)
        for name in list(sys.modules):
            if name in self._seen:
                continue
            self._seen.add(name)
            if (package := package_of(name)) in _IGNORED or package in _SHELLS or name in ("__main__", "__mp_main__"):
                continue
            namespace = instance_dict(sys.modules.get(name))
            file = namespace.get("__file__")
            if isinstance(file, str) and not is_installed(file):
                self._own[name] = namespace
            else:
                for key, value in list(namespace.items()):
                    if issubclass(type(value), _STORES) and not str(key).startswith("__"):
                        self._stores[name, str(key)] = namespace, length(value) or 0
                    elif issubclass(type(value), type) and (members := vars(value)).get("__module__") == name:
                        # A registry, such as pyplot's of its figures, may be an attribute of a class.
                        for member, store in list(members.items()):
                            if type(store) in _REGISTRIES and not str(member).startswith("__"):
                                self._stores[name, f"{key}.{member}"] = members, len(store)

    def own_files(self) -> list[str]:
        files = (namespace.get("__file__") for namespace in self._own.values())
        return [os.path.abspath(file) for file in files if isinstance(file, str) and not is_installed(file)]

    def namespace_ids(self) -> set[int]:
        return set(map(id, self._own.values()))

    def own_globals(self) -> Roots:
        roots: Roots = {}
        for module, namespace in self._own.items():
            for name, value in list(namespace.items()):
                if issubclass(type(value), type):
                    if vars(value).get("__module__") == namespace.get("__name__"):
                        roots.update(class_attributes([value]))
                elif not str(name).startswith("__") and _is_data(value):
                    roots[f"module {module}", str(name)] = value
        return roots

    def library_stores(self) -> Roots:
        """The containers and caches among installed packages' globals that have at least doubled in length."""
        grown = [
            (now, module, name, store)
            for (module, name), (namespace, then) in self._stores.items()
            if (now := length(store := namespace.get(name.rpartition(".")[2])) or 0) > 2 * then
        ]
        grown.sort(key=lambda entry: -entry[0])
        return {(f"module {module}", name): store for _, module, name, store in grown[:_MOST_LIBRARY_STORES]}


def length(value: Any) -> int | None:
    """Return the length of a builtin container or cached function, without running a subclass's code."""
    kind = type(value)
    if kind in _SIZED:
        return len(value)
    if kind is CACHED_FUNCTION:
        return int(value.cache_info().currsize)
    if not issubclass(kind, _SIZED):
        return None
    return int(next(base.__len__(value) for base in _SIZED if issubclass(kind, base)))


def _is_data(value: Any) -> bool:
    if type(value) is types.MethodType:
        value = value.__self__
    kind = type(value)
    return not (kind in ATOMS or issubclass(kind, types.ModuleType) or package_of(kind.__module__) in _SHELLS)


def class_attributes(kinds: Iterable[type]) -> Roots:
    """Return the class attributes that hold data, such as a dict that all instances share, or a cached method."""
    roots: Roots = {}
    for base in dict.fromkeys(base for kind in kinds for base in kind.__mro__):
        members: Mapping[str, Any] = vars(base)
        if package_of(module := members.get("__module__", "builtins")) not in _IGNORED:
            scope = "module __main__" if module == "__mp_main__" else f"module {module}"
            for name, value in list(members.items()):
                if type(value) in (staticmethod, classmethod):
                    value = value.__func__
                if type(value) is CACHED_FUNCTION or (not name.startswith("__") and _is_data(value)):
                    roots[scope, f"{base.__name__}.{name}"] = value
    return roots


MODULES = ModuleGlobals()
