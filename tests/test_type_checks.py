"""Which containers a dataset's code tests with `is`."""

import collections
import dataclasses
import functools
import textwrap

import pytest

from flatload.objects.type_checks import type_is_checked
from flatload.objects.walk import walk

LISTS = "rows other part"
CASES = {
    "return type(self.rows) is list": "rows",
    "return list is not type(self.rows)": "rows",
    "return self.rows.__class__ is list": "rows",
    "return type(self.alias) is list": "other",
    "return type(self.computed) is list": LISTS,
    "return type(OTHER) is list": "other",
    "return type(self.rows) is dict": "",
    "return type(self.table) is collections.OrderedDict": "table",
    "return type(self.rows) is self.kind": "rows",
    "return type(self.rows) is type(self.table)": "rows table",
    "return type(self.rows) == list or isinstance(x, list) or x is None or x is OTHER": "",
    "return type(x) is list": LISTS,
    "return type(x) is str or type(x) is type(None) or type(x) is type(self)": "",
    "kind = type(x)\nreturn kind is list": LISTS,
    "kind = type(self.rows)\nreturn list is kind": "rows",
    "return (kind := type(x)) is list": LISTS,
    "return x is list": LISTS,
    "rows = self.rows\nreturn type(rows) is list": "rows",
    "return type(self.other if x else self.rows) is list": LISTS,
    "found = type(self.rows) is (list if x else tuple)\nfor _ in x: pass": "rows",
    "return type(self.rows[x]) is list": "",
    "return type(self.rows[x + 1]['a']) is list": "",
    "row = self.rows[x]\nreturn type(row) is list": "",
    "row = self.rows.get(x, None)\nreturn type(row) is list": "",
    "row = self.rows[x]\nrow = row[0]\nreturn type(row) is list": "",
    "row = self.rows[x]\nif x: row = x\nreturn type(row) is list": LISTS,
    "for row in self.rows:\n  if type(row) is list: return": "",
    "for key, value in self.rows[x].items():\n  if type(value) is list: return": "part",
    "return [type(value) is list for value in x]": "part",
    "return any(type(value) is list for value in x)": "part",
    "return type(self.parts['a']) is list": "part",
    "for rows in (self.rows, self.other):\n  if type(rows) is list: return": LISTS,
    "rows, key = self.locate(x)\nreturn type(rows) is list": LISTS,
    "ids, label = self.rows[x]\nreturn type(ids) is list": "part",
    "return is_a_list(x)": LISTS,
    "return cached_is_a_list(x)": LISTS,
    "return dataclasses.asdict(x), Point(1) == x": "",
}


def is_a_list(value):
    return type(value) is list


@functools.cache
def cached_is_a_list(value):
    return type(value) is list


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize("through_code", [False, True])
def test_only_the_containers_that_a_test_may_concern_are_found(through_code):
    containers = {"rows": [0] * 9, "other": [0] * 9, "part": [0] * 9, "table": collections.OrderedDict(a=1)}
    found = {}
    for body in CASES:
        namespace = globals() | {"OTHER": containers["other"]}
        exec(f"def read(self, x):\n{textwrap.indent(body, '  ')}", namespace)
        dataset = type("Rows", (), {"__getitem__": namespace["read"], "computed": property(lambda self: None)})()
        vars(dataset).update(containers, alias=containers["other"], OTHER=containers["other"])
        dataset.parts = {"a": vars(dataset).pop("part")}
        nodes = walk({"dataset": dataset}, lambda node: len(node.value) < 9, through_code=through_code)
        is_checked = type_is_checked(nodes)
        found[body] = " ".join(name for name, container in containers.items() if is_checked(nodes[id(container)]))
    assert found == CASES


def test_a_closure_is_found_by_its_variable():
    rows = [0] * 9
    nodes = walk({"transform": lambda: type(rows) is list}, lambda node: False)
    assert type_is_checked(nodes)(nodes[id(rows)])
