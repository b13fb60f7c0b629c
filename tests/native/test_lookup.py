"""The compiled search finds what a dict does, and so does the one in Python."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatload import SharedDict, SharedSet
from flatload.containers import index

native = pytest.importorskip("flatload.containers._lookup")

EDGES = [0, -1, -2, 2**61 - 1, 2**61, -(2**61) + 1, 2**63 - 1, -(2**63)]
ints = st.one_of(st.sampled_from(EDGES), *(st.integers(-(2**bits), 2**bits - 1) for bits in (7, 15, 31, 63)))
texts = st.text(st.characters() | st.sampled_from("\0\ud800é"), max_size=5)
strangers = [2**63, -(2**70), True, 1.0, np.int8(1), np.str_("a"), "", b"a", None, (1,)]


def both_ways(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "_COMPILED", False)
        plain = build()
    compiled = build()
    assert type(compiled._find) is native.Finder and type(plain._find) is not native.Finder
    return compiled, plain


@given(st.lists(ints) | st.lists(texts), st.lists(ints | texts), st.sampled_from([int, str, lambda n: [n]]))
def test_lookups(keys, others, make_value):
    expected = {key: make_value(position) for position, key in enumerate(keys)}
    asked = [*keys, *others, *strangers]
    for shared in both_ways(lambda: SharedDict(expected)):
        assert [shared.get(key) for key in asked] == [expected.get(key) for key in asked]


@pytest.mark.parametrize("make_key", [lambda n: n << 20, lambda n: -n * 48271, "images/{}.jpg".format, "é{}".format])
@pytest.mark.parametrize("count", [2**14 - 1, 2**14])
def test_a_table_in_shared_memory(make_key, count):
    for shared in both_ways(lambda: SharedSet(map(make_key, range(0, 2 * count, 2)))):
        assert [make_key(n) in shared for n in range(2 * count)] == [True, False] * count


def test_a_finder_keeps_its_buffers_and_no_key():
    find, key = SharedDict((f"é{n}", n) for n in range(50_000))._find, "é" + str(49_999)
    before = sys.getrefcount(key), sys.getsizeof(key)
    assert find(key) == 49_999
    assert (sys.getrefcount(key), sys.getsizeof(key)) == before
    with pytest.raises(TypeError, match="unhashable"):
        find([])
