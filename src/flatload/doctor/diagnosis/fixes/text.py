"""Writing a fix: sentences, commands, and changes to the program's lines."""

import ast
import re
import shlex
import textwrap
from collections.abc import Iterable, Sequence

from flatload._errors import printable
from flatload.doctor.diagnosis.fixes.program import Program, SourceFile
from flatload.doctor.record import IteratorRecord

_MOST_REPLACED_LINES = 4
_CLAUSE = re.compile(r"\s*(elif|else|except|finally)\b")
_PRIMARIES = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


def say(sentence: str, *code: str) -> str:
    """Return a sentence and the lines to paste. Each stays one line, whatever the names in it."""
    return "\n".join([printable(sentence), *(f"    {printable(line)}" for line in code)])


def join(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def command(words: Iterable[str]) -> str:
    def quote(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"

    return " ".join(map(quote, words))


def operand(file: SourceFile, node: ast.expr) -> str:
    """Return an expression's code, in parentheses unless it binds as tightly as a name does."""
    return file.code(node) if isinstance(node, _PRIMARIES) else f"({file.code(node)})"


def called(file: SourceFile, node: ast.expr, method: str) -> str:
    """Return the code that calls a method of an expression."""
    return f"{operand(file, node)}.{method}()"


def with_keyword(file: SourceFile, call: ast.Call, name: str, value: str, *, without: str = "") -> str:
    """Return the code of a call with one keyword argument set, and perhaps another left out."""
    kept = [file.code(keyword) for keyword in call.keywords if keyword.arg not in (name, without, None)]
    setting = f"{name}={value}"
    # A dict of arguments may have this one too, and Python refuses to be given it twice.
    if unpacked := [file.code(keyword) for keyword in call.keywords if keyword.arg is None]:
        setting = f'**{{{", ".join(unpacked)}, "{name}": {value}}}'
    arguments = [*map(file.code, call.args), *kept, setting]
    return f"{file.code(call.func)}({', '.join(arguments)})"


class Patch:
    """Changes to the program. Their line numbers are those of the files as they ran."""

    def __init__(self) -> None:
        self._replaced: dict[tuple[SourceFile, ast.stmt], dict[ast.expr, str]] = {}
        self._added: dict[tuple[SourceFile, float, str], list[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._replaced or self._added)

    def replace(self, file: SourceFile, node: ast.expr, code: str, *, needs: str = "") -> None:
        """Replace an expression. `needs` is a module that the new code uses."""
        self._replaced.setdefault((file, file.statement(node)), {})[node] = code
        self.need(file, needs)

    def add_before(self, file: SourceFile, statement: ast.stmt, *code: str, needs: str = "") -> None:
        while _CLAUSE.match(file.lines[statement.lineno - 1]):  # Nothing can stand before `else: kept.append(x)`.
            statement = file.statement(next(file.around(statement)))
        line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        self._add(file, line - 0.5, f"Before {file.name}:{line}", code)
        self.need(file, needs)

    def add_after(self, file: SourceFile, statement: ast.stmt, *code: str, needs: str = "") -> None:
        # All its lines are named, since the last may be indented further than the new ones must be.
        self._add(file, (statement.end_lineno or 0) + 0.5, f"After {file.name}:{_lines(statement)}", code)
        self.need(file, needs)

    def need(self, file: SourceFile, module: str) -> None:
        if module and not file.imports(module):
            body = file.tree.body[ast.get_docstring(file.tree) is not None :]
            first = next(node for node in body if getattr(node, "module", "") != "__future__")
            self.add_before(file, first, f"import {module}")

    def _add(self, file: SourceFile, line: float, place: str, code: Sequence[str]) -> None:
        lines = self._added.setdefault((file, line, place), [])
        if not set(code) <= set(lines):
            lines += code

    def or_pattern(self, sentence: str, *pattern: str) -> str:
        """Return a sentence, which comes without its full stop, and the changes, or failing those lines to adapt."""
        return join(say(f"{sentence}."), str(self)) if self else say(f"{sentence}:", *pattern)

    def __str__(self) -> str:
        steps = [(file.name, line, say(f"{place}, add:", *code)) for (file, line, place), code in self._added.items()]
        for (file, statement), changes in self._replaced.items():
            steps += [(file.name, line, text) for line, text in _replacements(file, statement, changes)]
        return join(*(text for _, _, text in sorted(steps)))


def set_option(program: Program, iterator: IteratorRecord | None, name: str, value: str) -> str:
    """Return the change that gives a loader an argument, or "" if the call that makes it wasn't found."""
    patch = Patch()
    if found := program.loader_call(iterator):
        patch.replace(*found, with_keyword(*found, name, value))
    return str(patch)


def _is_simple(statement: ast.stmt) -> bool:
    return not hasattr(statement, "body") and not isinstance(statement, ast.Match)


def _lines(node: ast.expr | ast.stmt) -> str:
    return str(node.lineno) if node.lineno == node.end_lineno else f"{node.lineno}-{node.end_lineno}"


def _within_line(file: SourceFile, node: ast.expr, new: str) -> str:
    """Say how to replace an expression, quoting as much around it as tells it from the rest of its line."""
    old, line = file.code(node), file.lines[node.lineno - 1]
    for outer in file.around(node):
        if line.count(old) <= 1 or not isinstance(outer, ast.expr) or outer.lineno != outer.end_lineno:
            break
        before, after = (
            line.encode()[outer.col_offset : node.col_offset],
            line.encode()[node.end_col_offset : outer.end_col_offset],
        )
        old, new, node = file.code(outer), before.decode() + new + after.decode(), outer
    return say(f"In {file.name}:{_lines(node)}, replace `{old}` with:", new)


def _replacements(file: SourceFile, statement: ast.stmt, changes: dict[ast.expr, str]) -> list[tuple[int, str]]:
    outermost = [node for node in changes if changes.keys().isdisjoint(file.around(node))]
    lines = [line.encode() for line in file.lines[statement.lineno - 1 : statement.end_lineno]]
    stands_alone = _is_simple(statement) and not lines[0][: statement.col_offset].strip()
    if not stands_alone or len(lines) > _MOST_REPLACED_LINES:
        return [(node.lineno, _within_line(file, node, changes[node])) for node in outermost]
    # Columns count bytes. Going backwards keeps those of the remaining nodes right.
    for node in sorted(outermost, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - statement.lineno, (node.end_lineno or 0) - statement.lineno
        joined = lines[first][: node.col_offset] + changes[node].encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [joined]
    code = textwrap.dedent(b"\n".join(lines).decode().expandtabs(4)).split("\n")
    return [(statement.lineno, say(f"Replace {file.name}:{_lines(statement)} with:", *code))]
