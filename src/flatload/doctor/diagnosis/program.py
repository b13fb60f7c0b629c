"""Finding the lines of the watched program that a finding is about."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from flatload.doctor.record import MemoryHolder, RunRecord
from flatload.doctor.stacks import StackFrame

_ADDING = ("append", "appendleft", "add", "extend", "insert", "put", "update")
_LAST_NAME = re.compile(r"(\w+)>?(\[[^\[]*\])*$")


class Store(NamedTuple):
    """A line that adds to a container or a sum."""

    place: str
    line: str
    end: int | None
    """If it adds one plain expression, the position in the line at which a method of that can be called."""


def source_line(record: RunRecord, frame: StackFrame) -> str:
    lines = record.sources.get(frame.file, "").split("\n")
    return lines[frame.line - 1].strip()[:160] if 0 < frame.line <= len(lines) else ""


def _nodes(text: str) -> Iterator[tuple[str, ast.AST]]:
    """Yield each node of a file, with the qualified name of the function or class that it is in."""
    try:
        with warnings.catch_warnings(action="ignore"):
            waiting: list[tuple[str, ast.AST]] = [("", ast.parse(text))]
    except (SyntaxError, ValueError, RecursionError):
        return
    for scope, node in waiting:
        yield scope, node
        inner = f"{scope}.{node.name}" if isinstance(node, ast.FunctionDef | ast.ClassDef) else scope
        waiting += [(inner, child) for child in ast.iter_child_nodes(node)]


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _addition(node: ast.AST) -> tuple[ast.expr, ast.expr, bool] | None:
    """If a node adds to something, return that, the value, and whether the value is added as it is."""
    match node:
        case ast.Call(func=ast.Attribute(value=container, attr=method), args=[*_, value]) if method in _ADDING:
            return container, value, method not in ("extend", "update")
        case ast.Assign(targets=[ast.Subscript(value=container)], value=value):
            return container, value, True
        case ast.AugAssign(target=total, op=ast.Add(), value=value):
            return total, value, False
        case ast.Assign(targets=[total], value=ast.BinOp(left, ast.Add(), value)) if _name(left) == _name(total):
            return total, value, False
    return None


def _is_holder(node: ast.expr, scope: str, file: str, holder: MemoryHolder) -> bool:
    if isinstance(node, ast.Attribute):
        return bool(holder.owner) and (_name(node.value) != "self" or f".{holder.owner}." in scope)
    if holder.scope.startswith("module ") or holder.path.endswith(">"):
        return not holder.owner or holder.path.endswith(">")
    return not holder.owner and f".{holder.scope}".endswith(f".{scope.rpartition('.')[2]}() in {file}")


def stores(record: RunRecord, holder: MemoryHolder) -> Iterator[Store]:
    """Yield the program's own lines that add to a holder."""
    name = _LAST_NAME.search(holder.path)
    for path, text in record.sources.items():
        file = os.path.basename(path)
        for scope, node in _nodes(text) if name and name[1] in text else ():
            if not name or not (addition := _addition(node)):
                continue
            container, value, is_whole = addition
            while isinstance(container, ast.Subscript):
                container = container.value
            if _name(container) == name[1] and _is_holder(container, scope, file, holder):
                line = text.split("\n")[value.lineno - 1]
                is_plain = isinstance(value, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
                is_plain &= value.lineno == value.end_lineno and (is_whole or holder.length is None)
                end = len(line.encode()[: value.end_col_offset].decode(errors="ignore").lstrip())  # Columns are bytes.
                yield Store(f"{file}:{value.lineno}", line.strip(), end if is_plain else None)


def made_by(record: RunRecord, frame: StackFrame, makers: tuple[str, ...], *, lines: int = 1) -> str:
    """Return a variable that the program assigns from one of these classes, and uses in the lines up to a frame's."""
    used = "\n".join(record.sources.get(frame.file, "").split("\n")[max(frame.line - lines, 0) : frame.line])
    for text in record.sources.values():
        for _, node in _nodes(text) if any(maker in text for maker in makers) else ():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                sides = node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value
                for target, value in zip(*(getattr(side, "elts", [side]) for side in sides), strict=False):
                    is_made = isinstance(value, ast.Call) and _name(value.func) in makers
                    if is_made and _name(target) and re.search(rf"\b{_name(target)}\b", used):
                        return ast.unparse(target)
    return ""
