"""Finding the lines of the watched program that a finding is about."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from flatload.doctor.record import IteratorRecord, MemoryHolder
from flatload.doctor.stacks import StackFrame

T = TypeVar("T")
N = TypeVar("N", bound=ast.AST)
Function = ast.FunctionDef | ast.AsyncFunctionDef

CACHES = ("cache", "lru_cache")
_ADDING = {"append", "appendleft", "add", "extend", "insert", "put", "setdefault", "update"}
_ITEMS = re.compile(r"(\[[^\[]*\])+$")
_LAST_NAME = re.compile(r"(\w+)>?$")
_SITE = re.compile(r"(.+?):(\d+)(?: in .*)?")


class SourceFile:
    def __init__(self, path: str, text: str) -> None:
        self.name, self.text, self.lines = os.path.basename(path), text, text.split("\n")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.parse("")
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def nodes(self, kind: type[N]) -> list[N]:
        return [node for node in self._parents if isinstance(node, kind)]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that contain this one, innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.around(node)) if isinstance(outer, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements among which this one stands."""
        fields = ast.iter_fields(self._parents[statement])
        return next(value for _, value in fields if isinstance(value, list) and statement in value)

    def function(self, node: ast.AST) -> Function | None:
        return next((outer for outer in self.around(node) if isinstance(outer, Function)), None)

    def class_name(self, node: ast.AST) -> str:
        return next((outer.name for outer in self.around(node) if isinstance(outer, ast.ClassDef)), "")

    def code(self, node: ast.AST) -> str:
        """Return a node's own text if that is on one line, and otherwise the same code on one line."""
        text = ast.get_source_segment(self.text, node)
        return text if text and "\n" not in text else ast.unparse(node)

    def imports(self, module: str) -> bool:
        imports = (node for node in self.tree.body if isinstance(node, ast.Import))
        return any(alias.name == module and not alias.asname for node in imports for alias in node.names)


@dataclass(frozen=True)
class Assignment:
    file: SourceFile
    target: ast.expr
    value: ast.expr


@dataclass(frozen=True)
class Addition:
    """A place that adds to a container or a sum."""

    file: SourceFile
    container: ast.expr
    value: ast.expr
    is_several: bool = False
    """The value's items are added, as by `extend`."""


def last_name(holder: MemoryHolder) -> str:
    """Return the variable or attribute that a holder is, or is an item of."""
    found = _LAST_NAME.search(_ITEMS.sub("", holder.path))
    return found[1] if found else ""


def name_of(node: ast.AST) -> str:
    """Return the last name in an expression such as `a.b[0]` or `a.b(c)`."""
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else node.func
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


class Program:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._parsed: dict[str, SourceFile] = {}

    def _parse(self, path: str) -> SourceFile:
        if path not in self._parsed:
            self._parsed[path] = SourceFile(path, self._sources[path])
        return self._parsed[path]

    def file_of(self, frame: StackFrame) -> SourceFile | None:
        return self._parse(frame.file) if frame.file in self._sources else None

    def find(self, kind: type[N], word: str) -> list[tuple[SourceFile, N]]:
        """Return the nodes of one kind in the files that have a word in them."""
        files = [self._parse(path) for path, text in self._sources.items() if word and word in text]
        return [(file, node) for file in files for node in file.nodes(kind)]

    def calls(self, name: str) -> list[tuple[SourceFile, ast.Call]]:
        return [(file, call) for file, call in self.find(ast.Call, name) if _is_named(call.func, name)]

    def loader_call(self, iterator: IteratorRecord | None) -> tuple[SourceFile, ast.Call] | None:
        """Return the call that makes an iterator's loader."""
        place = _SITE.fullmatch(iterator.site) if iterator else None
        for file, call in self.find(ast.Call, "Loader") if place else ():
            on_line = place and file.name == place[1] and call.lineno <= int(place[2]) <= (call.end_lineno or 0)
            if on_line and name_of(call.func).endswith("Loader"):
                return file, call
        return None

    def assignments_to(self, name: str) -> list[Assignment]:
        found = []
        for file, node in self.find(ast.stmt, name):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    pairs = [(target, node.value)]
                    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                        pairs = list(zip(target.elts, node.value.elts, strict=False))
                    found += [Assignment(file, *pair) for pair in pairs if _is_named(pair[0], name)]
        return found

    def assignments(self, holder: MemoryHolder) -> list[Assignment]:
        found = [] if holder.path.endswith("]") else self.assignments_to(last_name(holder))
        return _surest(found, [_fit(one.file, one.target, holder) for one in found])

    def additions(self, holder: MemoryHolder) -> list[Addition]:
        found = [one for file, node in self.find(ast.AST, last_name(holder)) if (one := _addition(file, node))]
        return _surest(found, [_fit(one.file, one.container, holder) for one in found])

    def item_reads(self, holder: MemoryHolder) -> list[tuple[SourceFile, ast.Subscript]]:
        """Return the places that give a name to one of a holder's items, as `row = self.rows[index]` does."""
        reads = [
            (file, node)
            for file, node in self.find(ast.Subscript, last_name(holder))
            if isinstance(node.ctx, ast.Load) and _is_named(node.value, last_name(holder))
            if not isinstance(next(file.around(node)), ast.Subscript | ast.Attribute)
            if (function := file.function(node)) and function.name != "__init__"
        ]
        return _surest(reads, [_fit(file, node.value, holder) for file, node in reads])

    def cache_decorators(self, holder: MemoryHolder) -> list[tuple[SourceFile, ast.expr]]:
        """Return the decorators that make a cached function."""
        name = last_name(holder)
        return [
            (file, decorator)
            for file, function in self.find(ast.FunctionDef, name)
            for decorator in function.decorator_list
            if function.name == name and name_of(decorator) in CACHES
        ]


def _surest(found: list[T], fits: list[int]) -> list[T]:
    return [one for one, fit in zip(found, fits, strict=True) if fit and fit == max(fits)]


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and name_of(node) == name


def _addition(file: SourceFile, node: ast.AST) -> Addition | None:
    match node:
        case ast.Call(func=ast.Attribute(value=container, attr=method), args=[*_, value]) if method in _ADDING:
            if method == "setdefault" and isinstance(next(file.around(node)), ast.Attribute | ast.Subscript):
                return None  # It only makes the inner container that is then added to.
            return Addition(file, container, value, method in ("extend", "update"))
        case ast.AugAssign(target=container, op=ast.Add(), value=value):
            return Addition(file, container, value, isinstance(value, ast.List | ast.ListComp))
        case ast.Assign(targets=[*_, ast.Subscript(value=container)], value=value):
            return Addition(file, container, value)
        case ast.Assign(targets=[ast.Name() | ast.Attribute() as target], value=value):
            if any(ast.unparse(part) == ast.unparse(target) for part in ast.walk(value) if type(part) is type(target)):
                return Addition(file, target, value)
    return None


def _fit(file: SourceFile, node: ast.expr, holder: MemoryHolder) -> int:
    """Say how surely an expression is the holder or one of its items: 0 is not at all, and 2 is surest."""
    keys = []
    while isinstance(node, ast.Subscript | ast.Call):
        if isinstance(node, ast.Subscript):
            keys.append(node.slice)
            node = node.value
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "setdefault":
            node = node.func.value
        else:
            return 0
    if not _is_named(node, last_name(holder)):
        return 0
    key = keys[-1] if keys and holder.path.endswith("]") else None
    if isinstance(key, ast.Constant) and f"[{key.value!r}]" not in holder.path:
        return 0
    path = _ITEMS.sub("", holder.path)
    if isinstance(node, ast.Attribute):
        if "." not in path and not holder.scope.startswith("module "):
            return 0
        return 2 if name_of(node.value) != "self" or file.class_name(node) == holder.owner else 1
    if "." in path and not path.endswith(">"):
        return int(file.function(node) is None and file.class_name(node) == path.partition(".")[0])
    if holder.scope.startswith("module ") or path.endswith(">"):
        module = holder.scope.removeprefix("module ").rpartition(".")[2]
        return 2 if module == "__main__" or file.name == f"{module}.py" else 1
    function = file.function(node)
    return 2 if function and f".{holder.scope}".endswith(f".{function.name}() in {file.name}") else 0
