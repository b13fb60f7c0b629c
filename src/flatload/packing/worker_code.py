"""The functions that a worker may run on a dataset, found by name, and their syntax trees."""

import ast
import functools
import linecache
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flatload._signals import suppress
from flatload.objects.code import is_the_programs, nested, package_of
from flatload.objects.walk import ObjectNode, instance_dict

CALLED_FROM_OUTSIDE = frozenset(
    {"__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__contains__", "__call__", "__setstate__"}
    | {"__getattr__", "__getattribute__", "forward", "state_dict", "load_state_dict", "collate_fn"}
)
_RUN_BY_THE_TRAINER = {"__init__", "__post_init__", "__new__", "__getstate__", "__reduce__", "__reduce_ex__"}
_UNAWARE_OF_DATASETS = sys.stdlib_module_names | {"flatload", "numpy", "torch"}


@dataclass(frozen=True)
class Function:
    function: types.FunctionType
    owner: type | None = None
    """The class of which it is a method."""

    @functools.cached_property
    def names(self) -> set[str]:
        """The globals, attributes and strings that it mentions."""
        parts = (part for code in nested(self.function.__code__) for part in (*code.co_names, *code.co_consts))
        return {part for part in parts if type(part) is str}

    @functools.cached_property
    def variables(self) -> set[str]:
        codes = nested(self.function.__code__)
        return {name for code in codes for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)}

    @property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Each node of its syntax tree, with its parent. It is empty if the source can't be read."""
        return _parents(self.function.__code__.co_filename, self.function.__code__)

    def place(self, node: ast.AST | None = None) -> str:
        code = self.function.__code__
        return f"line {getattr(node, 'lineno', code.co_firstlineno)} of {os.path.basename(code.co_filename)}"


class WorkerCode:
    """It starts from the methods that a loader calls, and takes a name to mean every method and global that has it."""

    def __init__(self, nodes: Iterable[ObjectNode]) -> None:
        self.functions: dict[Function, None] = {}
        self.members: defaultdict[str, list[tuple[Any, type | None]]] = defaultdict(list)
        """By name: the attributes of the classes, each with its class, and the callable ones of their instances."""
        self.held: dict[Any, set[str]] = {}
        """The functions that the dataset or the loader holds, each with labels such as ".read" or "[0]"."""
        self._classes: set[type] = set()
        self._names = set(CALLED_FROM_OUTSIDE)
        self._pending: list[tuple[Any, type | None]] = []
        for node in nodes:
            self._add_class(type(node.value))
            if callable(node.value):
                self._pending.append((node.value, None))
                for name in {place.label[1:] for place in node.references if place.label.startswith(".")}:
                    self.members[name].append((node.value, None))
            if type(node.value) is types.FunctionType:
                self.held[node.value] = {place.label for place in node.references}
        reached = set()
        while self._pending:
            value, owner = self._pending.pop()
            if (id(value), owner) not in reached:
                reached.add((id(value), owner))
                self._reach(value, owner)

    def _add_class(self, kind: type, *, is_made: bool = False) -> None:
        for base in kind.__mro__:
            if base not in self._classes and base.__module__ != "builtins":
                self._classes.add(base)
                for name, member in list(vars(base).items()):
                    if name not in _RUN_BY_THE_TRAINER:
                        self.members[name].append((member, base))
                    if is_made if name in _RUN_BY_THE_TRAINER else name in self._names:
                        self._pending.append((member, base))

    def _reach(self, value: Any, owner: type | None) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._add_function(Function(value, owner))
        elif kind in (staticmethod, classmethod, types.MethodType):
            self._pending.append((value.__func__, None))
        elif issubclass(kind, property):
            self._pending += [(value.fget, owner), (value.fset, owner)]
        elif is_the_programs((made := value if issubclass(kind, type) else kind).__module__):
            self._add_class(made, is_made=made is value)
        if not issubclass(kind, type):  # Decorators keep the function under one of these names.
            self._pending += [(instance_dict(value).get(name), owner) for name in ("__wrapped__", "func")]

    def _add_function(self, found: Function) -> None:
        function, names = found.function, found.names
        self.functions[found] = None
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                self._pending.append((cell.cell_contents, found.owner))
        module = function.__globals__.get("__name__")
        if "getattr" in names and found.owner and is_the_programs(module):  # It may compute a method's name.
            names = names | {name for name in vars(found.owner) if not name.startswith("__")}
        for name in names - self._names:
            self._pending += self.members.get(name, ())
        self._names |= names
        namespaces = [function.__globals__] if is_the_programs(module) or _may_know_datasets(module) else []
        for namespace in namespaces:  # `helpers.read` names a module, and then one of its globals.
            for value in map(namespace.get, names & namespace.keys()):
                if type(value) is not types.ModuleType:
                    self._pending.append((value, None))
                elif is_the_programs(value.__name__) and all(vars(value) is not known for known in namespaces):
                    namespaces.append(vars(value))


def _may_know_datasets(module: Any) -> bool:
    return package_of(module) not in _UNAWARE_OF_DATASETS


@functools.lru_cache(maxsize=256)
def _parents(file: str, code: types.CodeType) -> dict[ast.AST, ast.AST]:
    definitions = _definitions("".join(linecache.getlines(file))).get((code.co_name, code.co_firstlineno), ())
    return {child: node for one in definitions for node in ast.walk(one) for child in ast.iter_child_nodes(node)}


@functools.lru_cache(maxsize=8)
def _definitions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """A file's functions, by the name and first line that their code has."""
    found = defaultdict[tuple[str, int], list[ast.AST]](list)
    with suppress(SyntaxError, ValueError):  # The file has been edited since it was imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Lambda):
                found["<lambda>", node.lineno].append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found[node.name, [*node.decorator_list, node][0].lineno].append(node)
    return found
