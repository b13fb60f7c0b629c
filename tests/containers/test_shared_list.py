"""A plain list is the oracle."""

import collections
import copy
import operator
import random
import threading
import weakref
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import assert_same
from support.processes import MIB

from flatload import FlatloadError, SharedList
from flatload.memory.usage import footprint

Point = collections.namedtuple("Point", "x y")
scalars = [st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(st.characters()), st.binary()]
values = st.recursive(
    st.one_of(scalars),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
uniform = st.one_of([st.lists(scalar) for scalar in scalars])
lists = st.lists(values, max_size=8) | uniform | st.builds(operator.add, uniform, uniform)


@given(lists, st.data())
def test_reading(items, data):
    shared = SharedList(iter(items))
    assert_same([len(shared), list(shared), list(reversed(shared))], [len(items), items, items[::-1]])
    for index in range(-len(items), len(items)):
        assert_same([shared[index], shared[np.int64(index)], shared[torch.tensor(index)]], [items[index]] * 3)
    chosen = data.draw(st.slices(len(items) + 2))
    assert_same(shared[chosen], items[chosen])
    for outside in (len(items), -len(items) - 1, 10**30):
        with pytest.raises(IndexError):
            shared[outside]


small = st.lists(st.integers(0, 3), max_size=4)


@given(small, small, st.integers(0, 3))
def test_operators(items, other, value):
    shared = SharedList(items)
    for apply in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, operator.add):
        assert_same([apply(shared, other), apply(shared, SharedList(other))], [apply(items, other)] * 2)
        assert_same(apply(other, shared), apply(other, items))
    assert_same([shared * 2, 2 * shared, shared.copy(), bool(shared)], [items * 2, items * 2, items, bool(items)])
    assert (value in shared, shared.count(value)) == (value in items, items.count(value))
    if value in items[1:]:
        assert shared.index(value, 1) == items.index(value, 1)
    assert shared != tuple(items)


@pytest.mark.parametrize("last", [200, 2**20, 2**40, 2**70, 0.5, True, "text", None])
def test_a_late_item_of_another_kind(last):
    items = [i % 100 for i in range(200_000)] + [last]
    shared = SharedList(items)
    assert shared == items
    assert type(shared[0]) is int and type(shared[-1]) is type(last)


def test_exact_types():
    items = [Point(1, [2]), Path("a"), np.float32(1), np.arange(3), Fraction(1, 3), {1}, collections.OrderedDict(a=1)]
    items += [
        torch.ones(2, dtype=torch.bfloat16),
        torch.eye(2).t(),
        torch.ones(1, requires_grad=True),
        torch.ones(0, 2),
    ]
    items += [np.arange(6, dtype=">i2")[::2]]
    assert_same(list(SharedList(items)), items)


def test_a_view_is_stored_without_the_tensor_behind_it():
    table, before = torch.rand(1000, 1000), footprint().shared
    shared = SharedList(table)
    assert footprint().shared - before < table.nbytes + MIB
    assert torch.equal(shared[17], table[17])


def test_each_read_is_a_fresh_mutable_copy():
    shared = SharedList([{"box": [1], "array": np.zeros(2)}])
    shared[0]["box"].append(2)
    shared[0]["array"][0] = 1
    assert_same(shared[0], {"box": [1], "array": np.zeros(2)})


def test_a_generators_items_are_not_held():
    alive, most = weakref.WeakValueDictionary(), 0

    def generate():
        nonlocal most
        for number in range(20_000):
            alive[number] = item = {number}
            most = max(most, len(alive))
            yield item

    assert SharedList(generate())[-1] == {19_999}
    assert most <= 3


def test_works_where_lists_do():
    shared = SharedList[int](range(10))
    assert_same([np.array(shared), torch.tensor(shared)], [np.arange(10), torch.arange(10)])
    assert random.Random(0).sample(shared, 3) == random.Random(0).sample(range(10), 3)
    assert copy.copy(shared) == copy.deepcopy(shared) == shared
    assert repr(shared) == "SharedList([0, 1, 2, 3, ... 10 in all])"


@pytest.mark.parametrize(
    "write", [lambda s: s.append(1), lambda s: s.sort(), lambda s: operator.setitem(s, 0, 1), random.shuffle]
)
def test_a_write_says_what_to_do_instead(write):
    with pytest.raises(TypeError, match=r"read-only.*list\(shared\)"):
        write(SharedList([1, 2]))


def test_an_item_that_cannot_be_pickled():
    with pytest.raises(FlatloadError, match="can't be pickled"):
        SharedList([1, {"lock": threading.Lock()}])
