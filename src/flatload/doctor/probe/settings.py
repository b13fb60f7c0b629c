"""The attributes and globals that reading a dataset depends on, for telling when the training process changes one."""

import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from flatload._atoms import ATOMS
from flatload._signals import suppress
from flatload.doctor.probe.heap.roots import CACHED_FUNCTION
from flatload.objects import rngs, walk
from flatload.objects.code import instructions, is_the_programs, nested
from flatload.objects.fingerprints import SHORT, fingerprint, own_memory
from flatload.objects.sizes import spread

_ENTRIES = ("", "__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "collate_fn")
_FILLING = frozenset({"append", "add", "extend", "update", "setdefault", "pop", "popleft", "clear", "shuffle"})
_LINKS = ("]", ">", ".func", ".args", ".keywords", "__self__", "__func__", "defaults__", "__wrapped__")
_MOST_NODES = 2000


class DatasetReads:
    """What the code that makes batches names. That code is found by names alone, so none of it runs."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        roots = {"dataset": dataset, "collate_fn": collate_fn}
        nodes = walk.walk(roots, rngs.is_short, through_code=True, into_packages=False, most=_MOST_NODES).values()
        self._ways = [(n.path, n.value, [(id(way.holder.value), way.label) for way in n.references]) for n in nodes]
        functions: dict[str, list[types.FunctionType]] = defaultdict(list)
        for base in {base for node in nodes for base in type(node.value).__mro__}:
            for name, member in vars(base).items():
                if type(member := member.fget if type(member) is property else member) is types.FunctionType:
                    functions[name].append(member)
        for node in nodes:
            if type(node.value) is types.FunctionType:
                for label in [reference.label for reference in node.references] or [node.path]:
                    functions[_last_name(label) or "__call__"].append(node.value)
            node.references.clear()  # They form cycles, which would keep the program's objects after we are done.
        self.names: set[Any] = set(_ENTRIES)
        self._functions: list[types.FunctionType] = []
        while used := [function for name in self.names & functions.keys() for function in functions.pop(name)]:
            self._functions += used
            for code in (code for function in used for code in nested(function.__code__)):
                self.names.update(code.co_names, (one for one in code.co_consts if type(one) is str))

    def values(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the path, the name and the value of each thing that is read."""
        reached: dict[int, set[str]] = {}  # By id, the names that lead on from each object.
        for path, holder, ways in self._ways:
            if ways and not any(_last_name(label) in reached.get(key, ()) for key, label in ways):
                continue
            reached[id(holder)] = self.names
            kind, members = type(holder), walk.instance_dict(holder)
            if kind is types.FunctionType:
                is_read = holder in self._functions and is_the_programs(holder.__module__)
                # `self.epoch` must not be taken for a global of that name.
                steps = instructions(holder.__code__) if is_read else ()
                reached[id(holder)] = {"", *(step.argval for step in steps if step.opname == "LOAD_GLOBAL")}
                yield from self._variables(holder, reached[id(holder)]) if is_read else ()
            elif self._is_record(holder):
                yield from ((f"{path}[{key!r}]", key, holder[key]) for key in self.names & holder.keys())
            elif not issubclass(kind, walk.CODE):
                members = {**(vars(kind) if is_the_programs(kind.__module__) else {}), **members}
                for name, slot in walk.slots(kind):
                    with suppress(AttributeError):  # The slot is empty.
                        members[name] = slot.__get__(holder)
                yield from ((f"{path}.{name}", name, members[name]) for name in self.names & members.keys())

    def _variables(self, function: types.FunctionType, names: set[str]) -> Iterator[tuple[str, str, Any]]:
        for name in names & function.__globals__.keys():
            yield name, name, (value := function.__globals__[name])
            if type(value) is types.ModuleType and is_the_programs(value.__name__):
                yield from ((f"{name}.{key}", key, vars(value)[key]) for key in self.names & vars(value).keys())
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield name, name, cell.cell_contents

    def _is_record(self, value: Any) -> bool:
        """Whether it is a dict, such as a configuration, of which the code reads only the keys that it names."""
        return type(value) is dict and len(value) <= SHORT and not self.names.isdisjoint(value)

    def marks(self) -> dict[str, Any]:
        """Return, by path, something that changes when the value does. An atom stands for itself."""
        values = ((path, value) for path, _, value in self.values() if type(value) is not CACHED_FUNCTION)
        return {path: _mark(value) for path, value in values if not self._is_record(value)}

    def settings(self, paths: set[str]) -> Iterator[str]:
        """Yield those of these paths that reading doesn't itself write to, as it does to a cache or a counter."""
        assigned, lines, filling = set(), defaultdict(set), set()
        for function in self._functions:
            for step in instructions(function.__code__):
                line = function, step.positions and step.positions.lineno
                if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                    assigned.add(step.argval)
                if type(step.argval) is str:
                    lines[step.argval].add(line)
                if step.opname == "STORE_SUBSCR" or (type(step.argval) is str and step.argval in _FILLING):
                    filling.add(line)
        for path, name, value in self.values():
            is_filled = (type(value) not in ATOMS or path.endswith("]")) and lines[name] & filling
            if path in paths and name not in assigned and not is_filled:
                yield path


def _last_name(label: str) -> str:
    """Return the name in a reference's label, or "" for an item or a part of a function, which need none."""
    return "" if label.endswith(_LINKS) else label.rpartition(".")[2]


def _mark(value: Any) -> Any:
    if type(value) in ATOMS:
        return value if value == value else "nan"
    # Of a large list or array a fingerprint has only the length, which shuffling it leaves as it is.
    sample: Any = None
    if type(value) is list:
        sample = [item if type(item := value[at]) in (int, str) else id(item) for at in spread(len(value), SHORT)]
    elif (array := own_memory(value)) is not None:
        sample = array.flat[spread(array.size, 4 * SHORT)].tobytes()
    return fingerprint(value), sample
