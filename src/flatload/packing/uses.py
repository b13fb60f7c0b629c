"""Whether a worker's code only uses a container in ways that a proxy serves exactly.

C code can tell a proxy from a list, and may then fall back on something else, or raise an error that the dataset
catches. Nothing shows that afterwards. So we follow the container through the source, from each place that reads its
attribute, and any use that isn't known to be safe leaves it unpacked.
"""

import ast
import bisect
import builtins
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from flatload.objects.code import is_the_programs
from flatload.objects.walk import ObjectNode
from flatload.packing.worker_code import CALLED_FROM_OUTSIDE, Function, WorkerCode

Keys = tuple[Any, ...]
"""How to get from an expression's value to the container: by these subscripts, of which None may be any."""
_CALL = object()
"""Among keys, it stands for a call."""
_DEEPEST = 8

_TESTS = (len, bool, isinstance, hasattr, callable)
_ORDERS = (iter, reversed, list, tuple, sorted)
_READ_THEIR_FIRST = (
    *(*_ORDERS, enumerate, set, frozenset, dict, sum, min, max, any, all, getattr),
    *(itertools.islice, itertools.cycle, bisect.bisect_left, bisect.bisect_right),
)
_READ_ALL = (zip, map, filter, itertools.chain)
_NEVER_GIVE_ITEMS = ("keys", "update", "append", "extend", "clear")
_BY_COMPUTED_NAME = {"vars", "__dict__", "getattr"}


class _UnsafeUseError(Exception):
    names_the_program = False


class ContainerUses:
    def __init__(self, nodes: Iterable[ObjectNode]) -> None:
        self._code = WorkerCode(nodes)
        self._followed: set[Any] = set()
        """What is known to be safe, or is being followed."""

    def obstacle(self, node: ObjectNode) -> str | None:
        """Why a proxy can't take a container's place, if it can't."""
        try:
            self._held(node, ())
        except _UnsafeUseError as error:
            self._followed.clear()
            return str(error)
        return None

    @functools.cached_property
    def tests_identity(self) -> bool:
        """Whether the program's code may ask if two items are one object, which two decoded strings never are."""
        own = (code for code in self._code.functions if is_the_programs(code.function.__module__))
        return any(_tests_identity(code, node) for code in own for node in code.parents)

    def _is_new(self, *step: Any) -> bool:
        is_new = step not in self._followed
        self._followed.add(step)
        return is_new

    def _held(self, node: ObjectNode, keys: Keys) -> None:
        for place in node.references:
            holder = place.holder.value
            if place.store is holder and len(keys) < _DEEPEST:
                is_named = type(place.key) is str or isinstance(holder, tuple)
                self._held(place.holder, (place.key if is_named else None, *keys))
            elif place.store is not None and place.store is not holder:
                self._attribute(place.label[1:], type(holder), keys)
            elif not (isinstance(holder, functools.partial) and keys and self._passed(holder.func, keys[0], keys[1:])):
                raise _UnsafeUseError(f"a {type(holder).__name__} holds it")

    def _attribute(self, name: str, kind: type | None, keys: Keys) -> None:
        """Follow each read of an attribute, on an instance of `kind` or with None on any object."""
        if not self._is_new(name, kind, keys):
            return
        for code in self._code.functions:
            owner = code.owner
            may_be_first = not owner or not kind or owner in kind.__mro__
            # A computed name is usually a record's field, unless it is looked up on the dataset.
            computes = may_be_first and not code.names.isdisjoint(_BY_COMPUTED_NAME)
            computes = computes and bool(owner or code.function in self._code.held)
            if name in code.names and not code.parents:
                raise _UnsafeUseError(f"the source of {code.function.__qualname__}, which may use it, can't be read")
            if computes or name in code.names:
                for node, more in _reads(code, name, may_be_first=may_be_first, computes=computes):
                    self._follow(code, node, (*more, *keys))

    def _variable(self, code: Function, name: str, keys: Keys) -> None:
        if self._is_new(code, name, keys):
            for node in code.parents:
                if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                    self._follow(code, node, keys)

    def _follow(self, code: Function, node: ast.AST, keys: Keys) -> None:
        try:
            if len(keys) <= _DEEPEST and self._is_safe(code, node, keys):
                return
        except _UnsafeUseError as later:
            if later.names_the_program:  # A line of the program's own says more than one of a library's.
                raise
        error = _UnsafeUseError(f"the code at {code.place(node)} may need the real container")
        error.names_the_program = is_the_programs(code.function.__module__)
        raise error

    def _is_safe(self, code: Function, node: ast.AST, keys: Keys) -> bool:
        """Judge the use of an expression's value, and follow it to wherever it goes next."""
        match parent := code.parents[node]:
            case ast.Subscript(value=value, slice=key, ctx=context) if value is node:
                if keys and isinstance(context, ast.Load):
                    self._item(code, parent, key, keys)
            case ast.Attribute():
                return not keys or self._method(code, parent, keys)
            case ast.Call(func=called) if called is node:
                if keys and keys[0] is _CALL:
                    self._follow(code, parent, keys[1:])
            case ast.Call(args=arguments):
                position = arguments.index(node)  # type: ignore[arg-type]
                is_known = not any(isinstance(earlier, ast.Starred) for earlier in arguments[:position])
                return is_known and self._argument(code, parent, position, keys)
            case ast.keyword(arg=name) if name and isinstance(call := code.parents[parent], ast.Call):
                return self._argument(code, call, name, keys)
            case ast.For(target=target) | ast.comprehension(target=target) if node is parent.iter:
                return not _yields(keys) or self._bind(code, target, keys[1:])
            case ast.Assign(targets=targets):
                return all(self._bind(code, target, keys) for target in targets)
            case ast.AnnAssign(target=target):
                return self._bind(code, target, keys)
            case ast.NamedExpr(target=target):
                self._follow(code, parent, keys)
                return self._bind(code, target, keys)
            case ast.BoolOp() | ast.IfExp() if node is not getattr(parent, "test", None):
                self._follow(code, parent, keys)
            case ast.Tuple(elts=items):
                is_known = not any(isinstance(item, ast.Starred) for item in items)
                self._follow(code, parent, (items.index(node) if is_known else None, *keys))  # type: ignore[arg-type]
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                self._follow(code, parent, (None, *keys))
            case ast.Return() | ast.Lambda():
                return not _is_nested(code, parent) and self._returned(code, keys)
            case ast.Match(cases=cases):
                return not keys and not any(_captures(case.pattern) for case in cases)
            case ast.Starred() | ast.YieldFrom():
                return not _yields(keys)
            case _:
                tests = ast.Compare | ast.If | ast.IfExp | ast.While | ast.UnaryOp | ast.Assert | ast.comprehension
                return isinstance(parent, tests | ast.Expr)
        return True

    def _item(self, code: Function, result: ast.AST, key: ast.AST, keys: Keys) -> None:
        if isinstance(key, ast.Slice):
            self._follow(code, result, (None, *keys[1:]))
        elif not isinstance(key, ast.Constant) or keys[0] in (None, key.value):
            self._follow(code, result, keys[1:])

    def _method(self, code: Function, method: ast.Attribute, keys: Keys) -> bool:
        """For a collection that has the container inside it."""
        call = code.parents[method]
        if not isinstance(call, ast.Call) or call.func is not method:
            return False
        if method.attr in ("get", "pop", "setdefault") and call.args:
            self._item(code, call, call.args[0], keys)
        elif method.attr in ("values", "items"):
            self._follow(code, call, (None, *[1][: method.attr == "items"], *keys[1:]))
        else:
            return method.attr in _NEVER_GIVE_ITEMS
        return True

    def _bind(self, code: Function, target: ast.AST, keys: Keys) -> bool:
        match target:
            case ast.Name(id=name) if name in code.variables:
                self._variable(code, name, keys)
            case ast.Attribute(attr=name):
                self._attribute(name, None, keys)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                if _yields(keys):
                    chosen = (one for place, one in enumerate(targets) if keys[0] in (None, place))
                    is_known = not any(isinstance(one, ast.Starred) for one in targets)
                    return is_known and all(self._bind(code, one, keys[1:]) for one in chosen)
            case _:
                return False
        return True

    def _returned(self, code: Function, keys: Keys) -> bool:
        """Follow a function's result to its calls, under every name that the function has."""
        function, owner = code.function, code.owner
        if function.__name__ == "__getattr__":  # Its caller named the attribute, and is followed for that.
            return True
        labels = self._code.held.get(function, set())
        names = {function.__name__, *(label[1:] for label in labels)}
        if names & (CALLED_FROM_OUTSIDE | {"func", "__func__"}) or any(label[0] != "." for label in labels):
            return False
        member = vars(owner).get(function.__name__, function) if owner else function
        if not owner and function.__globals__.get(function.__qualname__, function) is not function:
            return False  # A decorator calls it.
        if member is not function:  # A decorator has taken its place.
            self._attribute(function.__name__, None, (_CALL, *keys) if callable(member) else keys)
        elif self._is_new(function, keys):
            for caller in self._code.functions:
                scope = caller.function.__globals__
                if any(name in names or scope.get(name) is function for name in caller.names):
                    for node in caller.parents:
                        if any(_unbound(callee) is function for callee, _ in self._callees(caller, node)):
                            self._follow(caller, node, (_CALL, *keys))
        return True

    def _argument(self, code: Function, call: ast.Call, which: int | str, keys: Keys) -> bool:
        callees = self._callees(code, call.func)
        if len(callees) != 1 or not issubclass(type(builtin := callees[0][0]), type | types.BuiltinFunctionType):
            return bool(callees) and all(self._passed(one, which, keys, bound=bound) for one, bound in callees)
        if builtin is type:
            comparison = code.parents[call]
            return isinstance(comparison, ast.Compare) and not isinstance(comparison.ops[0], ast.Is | ast.IsNot)
        if builtin in _TESTS or type(which) is not int:
            return builtin in _TESTS
        if not keys:
            return builtin in _READ_ALL or (which == 0 and builtin in _READ_THEIR_FIRST)
        if builtin not in (*_ORDERS, enumerate, zip) or any(word.arg == "key" for word in call.keywords):
            return False
        if _yields(keys):
            self._follow(code, call, (None, *{enumerate: [1], zip: [which]}.get(builtin, []), *keys[1:]))
        return True

    def _callees(self, code: Function, called: ast.AST) -> list[tuple[Any, bool]]:
        """What an expression may stand for, and whether each is got from an instance's class. Empty if unknown."""
        if isinstance(called, ast.Name) and called.id not in code.variables:
            return [(code.function.__globals__.get(called.id, vars(builtins).get(called.id)), False)]
        if not isinstance(called, ast.Attribute):
            return []
        outer = self._callees(code, called.value)
        if len(outer) == 1 and issubclass(type(outer[0][0]), type | types.ModuleType):
            return [(inspect.getattr_static(outer[0][0], called.attr, None), False)]
        return [(member, owner is not None) for member, owner in self._code.members.get(called.attr, ())]

    def _passed(self, callee: Any, which: int | str | None, keys: Keys, *, bound: bool = False) -> bool:
        """Follow an argument into a Python function."""
        kind = type(callee)
        if kind in (staticmethod, classmethod, types.MethodType):
            return self._passed(callee.__func__, which, keys, bound=kind is not staticmethod)
        if kind is not types.FunctionType:
            call = inspect.getattr_static(kind, "__call__", None)
            return type(call) is types.FunctionType and self._passed(call, which, keys, bound=True)
        compiled, code = callee.__code__, Function(callee)
        names = compiled.co_varnames[: compiled.co_argcount + compiled.co_kwonlyargcount]
        if type(which) is int and which + bound < compiled.co_argcount:
            which = names[which + bound]
        if which not in names or not code.parents:
            return False
        self._variable(code, str(which), keys)
        return True


def _unbound(callee: Any) -> Any:
    return callee.__func__ if type(callee) in (staticmethod, classmethod, types.MethodType) else callee


def _is_nested(code: Function, node: ast.AST) -> bool:
    """Whether a node belongs to a function that is defined inside this one."""
    while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        node = code.parents[node]
    return node in code.parents


def _captures(pattern: ast.pattern) -> bool:
    """Whether a pattern may give its whole subject a name, as `list(rows)` does."""
    if isinstance(pattern, ast.MatchAs):
        return pattern.name is not None
    return isinstance(pattern, ast.MatchOr | ast.MatchClass) and any(map(_captures, pattern.patterns))


def _tests_identity(code: Function, node: ast.AST) -> bool:
    def may_be_item(operand: ast.AST) -> bool:
        match operand:
            case ast.Attribute(value):
                return may_be_item(value)
            case ast.Name(name):
                return name in code.variables
            case ast.Constant() | ast.Call(ast.Name("type")):
                return False
        return True

    match node:
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
            return may_be_item(left) and may_be_item(right)
        case ast.Name("id"):
            return "id" not in code.variables
    return False


def _yields(keys: Keys) -> bool:
    """Whether iterating leads to the container. Iterating a dict gives only its keys."""
    return bool(keys) and type(keys[0]) is not str


def _reads(code: Function, name: str, *, may_be_first: bool, computes: bool) -> Iterator[tuple[ast.AST, Keys]]:
    """The expressions that may give an attribute, or the dict that has it.

    `may_be_first` says whether the function's first argument may be the object that has the attribute.
    """
    first = code.function.__code__.co_varnames[: bool(code.function.__code__.co_argcount)]

    def is_first(subject: ast.AST) -> bool:
        return isinstance(subject, ast.Name) and subject.id in first

    for node in code.parents:
        match node:
            case ast.Attribute(subject, "__dict__", ast.Load()) | ast.Call(ast.Name("vars"), [subject]):
                if (computes and is_first(subject)) or (name in code.names and not is_first(subject)):
                    yield node, (name,)
            case ast.Attribute(subject, attribute, ast.Load()) | ast.Call(
                ast.Name("getattr"), [subject, ast.Constant(str(attribute)), *_]
            ):
                is_mangled = attribute.startswith("__") and name.endswith(attribute)
                if (attribute == name or is_mangled) and (may_be_first or not is_first(subject)):
                    yield node, ()
            case ast.Call(ast.Name("getattr"), [subject, *_]) if computes and is_first(subject):
                yield node, ()
