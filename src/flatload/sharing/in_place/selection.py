"""Which of a dataset's objects the `include` and `exclude` arguments of `share()` name."""

import difflib
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from flatload._atoms import ATOMS
from flatload._errors import BadTypeError, BadValueError
from flatload.objects import walk
from flatload.objects.walk import ObjectNode

ROOT = "dataset"
INDEX = -1
"""The position that stands for a table's index."""
_MOST_COMPARED = 2000
_NONE = "It holds no container, so leave the argument out."


Target = tuple[ObjectNode, int | None]
"""An object, and the position of one of its columns if only that is meant."""


def parse_paths(paths: Any, argument: str) -> list[str]:
    """Accept one path or several, and refuse anything else."""
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    listed = list(paths) if several else [paths]
    for path in listed:
        if not isinstance(path, str):
            raise BadTypeError(
                f"{argument} takes attribute paths as strings, and got a {type(path).__name__}. "
                f'Write {argument}="records" or {argument}=["records", "coco.anns"].'
            )
    return listed


def relative(path: str) -> str:
    """Turn a path that the log shows, such as "dataset.records", into the form that users write."""
    return path.removeprefix(ROOT).removeprefix(".")


def is_frame(value: Any) -> bool:
    """Whether a value is a DataFrame or a Series."""
    pandas = sys.modules.get("pandas")  # If it isn't imported, no DataFrame exists.
    return pandas is not None and issubclass(type(value), pandas.DataFrame | pandas.Series)


def column_labels(value: Any) -> list[str]:
    """What each column of a DataFrame adds to its path."""
    if not is_frame(value) or value.ndim == 1:
        return []
    return [f".{name}" if isinstance(name, str) and name.isidentifier() else f"[{name!r}]" for name in value.columns]


class Selection:
    """Paths are resolved to objects, so what is said about an object under one name holds under all of them."""

    def __init__(self, nodes: Mapping[int, ObjectNode], include: list[str] | None, exclude: list[str]) -> None:
        self._nodes = list(nodes.values())
        self._children = walk.children_of(self._nodes)
        self._limited = include is not None
        self.named: set[Target] = set()
        """What `include` names itself, as opposed to what lies under that."""
        self.covered_by: dict[str, set[Target]] = {}
        """All that each path of `include` covers."""
        for path in include or ():
            named, self.covered_by[path] = self._resolve(path, "include")
            self.named |= named
        self._included: set[Target] = set().union(*self.covered_by.values())
        self.named_by_exclude: set[Target] = set()
        self._excluded: set[Target] = set()
        for path in exclude:
            named, covered = self._resolve(path, "exclude")
            self.named_by_exclude |= named
            self._excluded |= covered

    def excludes(self, node: ObjectNode, column: int | None = None) -> bool:
        return (node, None) in self._excluded or (node, column) in self._excluded

    def wants(self, node: ObjectNode, column: int | None = None) -> bool:
        included = not self._limited or (node, None) in self._included or (node, column) in self._included
        return included and not self.excludes(node, column)

    def names(self, node: ObjectNode, column: int | None = None) -> bool:
        return (node, None) in self.named or (node, column) in self.named

    def under(self, top: ObjectNode, above: Iterable[ObjectNode] = ()) -> list[ObjectNode]:
        """An object and all that it leads to, other than by a reference back to one of its owners."""
        seen, owner = {top, *above}, top
        while owner is not self._nodes[0]:
            seen.add(owner := owner.references[0].holder)
        found = [top]
        for node in found:
            for _, child in self._children.get(node, ()):
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def excluded_among(self, items: Iterable[Any], least: int) -> ObjectNode | None:
        """Find an excluded container that these items are or hold. Converting them would store a copy of it."""
        kept = {
            id(node.value): node
            for node, column in self._excluded
            if (isinstance(node.value, list | dict | set | np.ndarray) or is_frame(node.value))
            and ((node, column) in self.named_by_exclude or _length(node.value) >= least)
        }
        remaining = iter(items)
        while kept and (level := list(islice(remaining, 1024))):
            for depth in range(3):
                unique = {id(item): item for item in level if type(item) not in ATOMS}
                for key in kept.keys() & unique.keys():
                    return kept[key]
                if depth < 2:
                    level = gc.get_referents(*(one for one in unique.values() if not issubclass(type(one), walk.CODE)))
        return None

    def _resolve(self, path: str, argument: str) -> tuple[set[Target], set[Target]]:
        """What a path names, and all that it covers."""
        text = path.replace('["', "['").replace('"]', "']")
        # A Subset has an attribute called "dataset", so a path that starts with that word may have two readings.
        matches = list(self._follow(self._nodes[:1], text if text.startswith("[") else f".{text}"))
        if text.startswith(ROOT) and not (matches and text == ROOT):
            matches += self._follow(self._nodes[:1], text.removeprefix(ROOT))
        if not matches:
            raise BadValueError(f"{argument}={path!r} matches nothing in the dataset. {self._advice(path)}")
        named: set[Target] = set()
        covered: set[Target] = set()
        for trail, column in filter(None, matches):
            named.add((trail[-1], column))
            if column is None:
                covered.update((node, None) for node in self.under(trail[-1], trail))
        return named, named | covered

    def _follow(self, trail: list[ObjectNode], rest: str) -> Iterator[tuple[list[ObjectNode], int | None] | None]:
        """Yield each way that spells `rest`. None stands for an attribute that holds a number, a string or None."""
        node = trail[-1]
        if not rest:
            yield trail, None
            return
        for label, child in self._children.get(node, ()):
            for spelling in _spellings(label):
                if rest.startswith(spelling) and rest[len(spelling) :][:1] in ("", ".", "["):
                    yield from self._follow([*trail, child], rest[len(spelling) :])
        for position, label in enumerate(column_labels(node.value)):
            if rest in _spellings(label):
                yield trail, position
        if rest == ".index" and is_frame(node.value):
            yield trail, INDEX
        if rest[0] == "." and type(walk.instance_dict(node.value).get(rest[1:], node)) in ATOMS:
            yield None

    def _advice(self, path: str) -> str:
        nodes = self._nodes[1:_MOST_COMPARED]
        known = {relative(node.path) + label: node for node in nodes for label in ["", *column_labels(node.value)]}
        known |= {relative(place.holder.path + place.label): node for node in nodes for place in node.references[:8]}
        for text in (path, relative(path)):
            for start, node in known.items():
                is_whole = isinstance(node.value, (*walk.CONTAINERS, np.ndarray)) and node not in self._children
                if is_whole and text.startswith((f"{start}.", f"{start}[")):
                    return f"share() takes or leaves {start!r} as a whole, so name that."
        last = path.rpartition(".")[2]
        near = [name for name in known if name.endswith(f".{last}")] + difflib.get_close_matches(relative(path), known)
        if near:
            return f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(near))[:4]))}?"
        tables = [name for name, node in known.items() if _length(node.value)]
        tables.sort(key=lambda name: -_length(known[name].value))
        return f"Name one of its attributes, such as {', '.join(map(repr, tables[:5]))}." if tables else _NONE


def _spellings(label: str) -> tuple[str, ...]:
    """A key or column may be written as an attribute, and the other way round."""
    if label.startswith("['"):
        return label, f".{label[2:-2]}"
    return (label, f"['{label[1:]}']") if label.startswith(".") else (label,)


def _length(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.size
    return len(value) if isinstance(value, walk.CONTAINERS) or is_frame(value) else 0
