"""Which containers the program's own code tests with `type(x) is list`, or the like.

In a worker a shared container has a look-alike type, which `==` takes for the real one and `is` can't. So such a
container has to be left alone. Where the bytecode doesn't say which object is tested, it may be any.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from flatload.objects.code import CodeFollower, is_the_programs, nested
from flatload.objects.walk import CONTAINERS, ObjectNode, instance_dict


class _Subject(NamedTuple):
    """What an expression may stand for: the object that has this name, or with `inside` whatever that contains."""

    name: str | None = None
    """An attribute or a global. None is any object."""
    inside: bool = False


class _Test(NamedTuple):
    subject: _Subject
    against: tuple[str, ...]
    """The other operand, if it is a global or a dotted name that starts with one."""
    certain: bool
    """Whether a type is plainly what is tested. If not, it counts only against a class."""


def type_is_checked(nodes: Mapping[int, ObjectNode]) -> Callable[[ObjectNode], bool]:
    """Return a function that says whether the code that these nodes reach may test a node's type with `is`."""
    checks: set[tuple[_Subject, type | None]] = set()
    code = _code_of(nodes)
    # The datasets have been made already, before any container was shared.
    made = {base for node in nodes.values() for base in type(node.value).__mro__ if issubclass(base, Dataset)}
    constructors = {id(vars(base).get("__init__")) for base in made}
    for function in (one for one in code if type(one) is types.FunctionType and id(one) not in constructors):
        if is_the_programs(function.__globals__.get("__name__")):
            for subject, against, certain in _tests(function.__code__):
                kind = _class_named(against, function.__globals__)
                if certain or kind is not None:
                    checks.add((subject, kind))
    if not checks:
        return lambda node: False
    # A property may return a container that is kept under another name.
    classes = (base for kind in code if issubclass(type(kind), type) for base in kind.__mro__)
    computed = {name for base in classes for name, member in vars(base).items() if type(member) is property}

    def is_checked(node: ObjectNode) -> bool:
        for (name, inside), kind in checks:
            if kind is None or kind is type(node.value):
                candidates = _containers_around(node) if inside else [node]
                if any(name is None or name in computed or _is_named(one, name) for one in candidates):
                    return True
        return False

    return is_checked


def _code_of(nodes: Mapping[int, ObjectNode]) -> list[Any]:
    """The functions and classes of these nodes, and those that they name in their turn."""
    follower, found = CodeFollower(into_packages=False), dict[int, Any]()
    pending = [node.value for node in nodes.values()]
    while pending:
        value = pending.pop()
        code = value if type(value) is types.FunctionType or issubclass(type(value), type) else type(value)
        if id(code) not in found:
            found[id(code)] = code
            for *_, child in follower.children(code):
                # Decorators keep the function under one of these names.
                pending += [child, *map(instance_dict(child).get, ("__wrapped__", "func"))]
            if type(code) is types.FunctionType:
                pending += [cell.cell_contents for cell in code.__closure__ or () if cell != types.CellType()]
    return list(found.values())


def _class_named(names: tuple[str, ...], namespace: dict[str, Any]) -> type | None:
    value = namespace.get(names[0], vars(builtins).get(names[0])) if names else None
    for name in names[1:]:
        value = inspect.getattr_static(value, name, None)
    return value if issubclass(type(value), type) else None


def _is_named(node: ObjectNode, name: str) -> bool:
    return any(reference.label.rpartition(".")[2] == name for reference in node.references)


def _containers_around(node: ObjectNode) -> list[ObjectNode]:
    found = [node]
    for one in found:
        holders = {reference.holder for reference in one.references}
        found += [holder for holder in holders - set(found) if issubclass(type(holder.value), CONTAINERS)]
    return found[1:]


@functools.lru_cache(maxsize=4096)
def _tests(code: types.CodeType) -> frozenset[_Test]:
    parts = (part for part in nested(code) if dis.opmap["IS_OP"] in part.co_code[::2])
    return frozenset(test for part in parts for test in _Reader(part).tests())


class _Step(NamedTuple):
    op: str
    argument: Any
    effect: int
    """How much it grows the stack."""
    joins: bool
    """Whether a jump leads here."""


_SYNONYMS = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_DEREF": "LOAD_FAST",
    "STORE_DEREF": "STORE_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "BUILD_LIST": "BUILD_TUPLE",
}


def _steps(code: types.CodeType) -> Iterator[_Step]:
    """The instructions, in one spelling for all versions of Python, and each doing one thing."""
    joins = False
    for one in dis.get_instructions(code):
        op, joins = one.opname.replace("_BORROW", ""), joins or one.is_jump_target
        if op in ("EXTENDED_ARG", "NOP", "PRECALL"):
            continue
        if op.count("_FAST") == 2:
            for verb, name in zip(op.split("_")[::2], one.argval, strict=True):
                yield _Step(f"{verb}_FAST", name, 1 if verb == "LOAD" else -1, joins)
                joins = False
        elif op == "CALL":
            yield _Step(op, one.argval, -1 - one.argval, joins)
        else:
            op = "BINARY_SUBSCR" if (op, one.argrepr) == ("BINARY_OP", "[]") else _SYNONYMS.get(op, op)
            yield _Step(op, one.argval, dis.stack_effect(one.opcode, one.arg, jump=False), joins)
        joins = False


class _Reader:
    """Reads one function's expressions backwards. An expression is known by the position of its last step."""

    def __init__(self, code: types.CodeType) -> None:
        self._steps = [_Step("START", None, 0, False), *_steps(code)]
        arguments = inspect.getargs(code)
        self._given = {*arguments.args, arguments.varargs, arguments.varkw, *code.co_freevars}

    def tests(self) -> Iterator[_Test]:
        for position, step in enumerate(self._steps):
            if step.op == "IS_OP":
                left, right = self._before(position - 1), position - 1
                yield from self._compared(left, right)
                yield from self._compared(right, left)

    def _compared(self, tested: int, other: int) -> Iterator[_Test]:
        if self._is_no_container_type(other) or self._is_no_container_type(tested):
            return
        against = self._dotted(other)
        for source in self._sources(tested):
            if (argument := self._typed(source)) is not None:
                yield from (_Test(subject, against, True) for subject in self._subjects(argument))
            elif against:
                yield _Test(_Subject(), against, False)
            elif source == 0:  # Branches hide the left operand, as in `type(x) is (list if flat else tuple)`.
                typed = filter(None, map(self._typed, range(other)))
                yield from (_Test(subject, (), True) for one in typed for subject in self._subjects(one))

    def _op(self, end: int) -> str:
        """The last operation of an expression, unless it has branches, as `a or b` has."""
        step, following = self._steps[end : end + 2]
        return "UNKNOWN" if following.joins and following.op != "FOR_ITER" else step.op

    def _before(self, end: int) -> int:
        """The expression under this one on the stack, or the start if branches hide it."""
        depth = 0
        while depth < 1 and end > 0 and not self._steps[end + 1].joins:
            depth += self._steps[end].effect
            end -= 1
        return end if depth == 1 else 0

    def _dotted(self, end: int) -> tuple[str, ...]:
        if self._op(end) == "LOAD_ATTR" and (owner := self._dotted(end - 1)):
            return (*owner, self._steps[end].argument)
        return (self._steps[end].argument,) if self._op(end) == "LOAD_GLOBAL" else ()

    def _typed(self, end: int) -> int | None:
        """The `x` of `type(x)` or `x.__class__`."""
        step = self._op(end), self._steps[end].argument
        is_call = step == ("CALL", 1) and self._dotted(self._before(end - 1)) == ("type",)
        return end - 1 if is_call or step == ("LOAD_ATTR", "__class__") else None

    def _is_no_container_type(self, end: int) -> bool:
        """Whether it is a constant, `self` or `cls`, or the type of one of them."""
        end = self._typed(end) or end
        op, argument = self._op(end), self._steps[end].argument
        return op == "LOAD_CONST" or (op == "LOAD_FAST" and argument in ("self", "cls"))

    def _sources(self, end: int, seen: tuple[str, ...] = ()) -> Iterator[int]:
        """The expression itself, or for a local variable every expression that is assigned to it."""
        name = self._steps[end].argument
        if self._op(end) != "LOAD_FAST" or name in self._given or name in seen:
            yield end
            return
        for position, step in enumerate(self._steps):
            if (step.op, step.argument) == ("STORE_FAST", name) and not self._restores(position):
                yield from self._sources(position - 1, (*seen, name))

    def _restores(self, store: int) -> bool:
        """Whether a store puts back a variable that a comprehension has hidden."""
        hidden = {step.argument for step in self._steps[:store] if step.op == "LOAD_FAST_AND_CLEAR"}
        after_loop = self._steps[self._first(store)].op in ("SWAP", "END_FOR", "POP_TOP", "POP_ITER")
        return after_loop and self._steps[store].argument in hidden

    def _first(self, end: int) -> int:
        """The step before a run of stores."""
        while self._steps[end].op == "STORE_FAST":
            end -= 1
        return end

    def _subjects(self, expression: int, seen: tuple[int, ...] = ()) -> Iterator[_Subject]:
        for end in set(self._sources(expression)) - set(seen):
            op, argument, further = self._op(end), self._steps[end].argument, (*seen, end)
            if op in ("LOAD_ATTR", "LOAD_GLOBAL"):
                yield _Subject(argument)
            elif op == "BINARY_SUBSCR":
                yield from self._items(self._before(end - 1), further)
            elif op == "FOR_ITER":
                yield from self._items(end - 2 if self._steps[end - 1].op == "GET_ITER" else 0, further)
            elif op == "CALL" and (owner := self._asked_for_an_item(end)):
                yield from self._items(owner, further)
            elif self._steps[self._first(end)].op == "UNPACK_SEQUENCE":
                # The parts of an item lie inside a container. Those of a function's result may be anything.
                yield _Subject(inside=self._steps[self._first(end) - 1].op in ("FOR_ITER", "BINARY_SUBSCR"))
            elif op not in ("LOAD_CONST", "BUILD_TUPLE", "BUILD_MAP"):
                yield _Subject()

    def _items(self, end: int, seen: tuple[int, ...]) -> Iterator[_Subject]:
        for source in self._sources(end):
            if self._op(source) in ("BUILD_TUPLE", "BUILD_MAP"):  # As in `for rows in (self.train, self.test)`.
                yield _Subject()
            else:
                yield from (subject._replace(inside=True) for subject in self._subjects(source, seen))

    def _asked_for_an_item(self, call: int) -> int | None:
        """The `x` of `x.get(key)`."""
        method = call - 1
        for _ in range(self._steps[call].argument):
            method = self._before(method)
        return method - 1 if (self._op(method), self._steps[method].argument) == ("LOAD_ATTR", "get") else None
