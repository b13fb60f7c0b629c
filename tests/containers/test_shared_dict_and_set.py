"""A plain dict or set is the oracle."""

import collections
import dataclasses
import operator
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import assert_same

from flatload import FlatloadError, SharedDict, SharedSet

atoms = [
    st.integers(-3, 3),
    st.integers(),
    st.integers(-(2**100), 2**100),
    st.booleans(),
    st.sampled_from([0.0, -0.0, 1.0, 2.5, float("inf"), 2.0**70]),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=2),
    st.sampled_from([Path("a"), Path("A"), Path("a/b"), None, frozenset({1, "a"})]),
]
keys = st.recursive(st.one_of(atoms), lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4)
key_lists = st.lists(keys, max_size=20) | st.one_of([st.lists(atom) for atom in atoms])


@given(key_lists, st.lists(keys, max_size=5))
def test_dict_reading(present, others):
    pairs = [(key, [position]) for position, key in enumerate(present)]
    plain, shared = dict(pairs), SharedDict(iter(pairs))
    for view in ("keys", "values", "items"):
        assert_same(list(getattr(shared, view)()), list(getattr(plain, view)()))
        assert_same(list(reversed(getattr(shared, view)())), list(reversed(getattr(plain, view)())))
    assert shared == plain and plain == shared and len(shared) == len(plain)
    for key in present + others:
        assert (key in shared, shared.get(key, "absent")) == (key in plain, plain.get(key, "absent"))
        if key not in plain:
            with pytest.raises(KeyError) as caught:
                shared[key]
            assert caught.value.args == (key,)
    extra = dict.fromkeys(others)
    assert_same([shared | extra, extra | shared, shared == extra], [plain | extra, extra | plain, plain == extra])
    assert shared.keys() & extra.keys() == plain.keys() & extra.keys()


@given(key_lists, key_lists)
def test_set_algebra(items, others):
    plain, shared, other = set(items), SharedSet(iter(items)), set(others + items[::2])
    assert (len(shared), set(shared)) == (len(plain), plain)
    assert [item in shared for item in other] == [item in plain for item in other]
    for name in ("and_", "or_", "sub", "xor", "eq", "le", "lt", "ge", "gt"):
        apply = getattr(operator, name)
        assert_same([apply(shared, other), apply(shared, SharedSet(other))], [apply(plain, other)] * 2)
        assert_same(apply(other, shared), apply(other, plain))
    for name in ("union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint"):
        assert_same(getattr(shared, name)(others), getattr(plain, name)(others))


@pytest.mark.parametrize("stored", [1, 1.0, True, np.int64(1), np.float32(1)])
@pytest.mark.parametrize("asked", [1, 1.0, True, np.int64(1), np.float32(1)])
def test_lookups_follow_equality(stored, asked):
    assert SharedDict({stored: "found"})[asked] == SharedDict({("a", stored): "found"})["a", asked] == "found"
    assert asked in SharedSet([stored])


def test_many_keys_with_a_common_stride():
    shared = SharedDict((key << 20, key) for key in range(100_000))
    assert all(shared[key << 20] == key and (key << 20) + 1 not in shared for key in range(100_000))


def test_a_defaultdicts_default_is_given_but_not_stored():
    shared = SharedDict(collections.defaultdict(list, a=[1]))
    assert (shared["b"], "b" in shared, shared.get("b"), len(shared)) == ([], False, None, 1)


@dataclasses.dataclass(frozen=True)
class Label:
    name: str


def test_keys_of_the_users_own_class():
    assert SharedDict({Label("a"): 1})[Label("a")] == 1
    with pytest.raises(FlatloadError, match="would never be found"):
        SharedSet([object()])


@pytest.mark.parametrize(
    "use", [lambda: SharedDict([([1], 2)]), lambda: SharedDict({1: 2})[[1]], lambda: SharedSet([{}])]
)
def test_unhashable_keys(use):
    with pytest.raises(TypeError, match="unhashable"):
        use()


def test_writes_say_what_to_do_instead():
    with pytest.raises(TypeError, match=r"read-only.*dict\(shared\)"):
        SharedDict({})["a"] = 1
    with pytest.raises(TypeError, match=r"read-only.*set\(shared\)"):
        SharedSet().add(1)


def test_repr_is_short():
    assert (
        repr(SharedDict((i, "x") for i in range(1000)))
        == "SharedDict({0: 'x', 1: 'x', 2: 'x', 3: 'x', ... 1,000 in all})"
    )
    assert repr(SharedSet([1])) == "SharedSet({1})"
