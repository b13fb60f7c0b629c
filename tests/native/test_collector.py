"""Records that are hidden from the garbage collector live and die as others do."""

import gc
import os
import sys
import weakref

import pytest
from native_support import in_a_fork

from flatload.memory.usage import private_bytes
from flatload.sharing.collector import hide_records

pytest.importorskip("flatload.sharing._collector")
pytestmark = pytest.mark.skipif(sys.version_info >= (3, 16), reason="this Python is newer than the extension")


class Node:
    def __init__(self):
        self.itself, self.parts = self, [[0.5]]


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer writes to pages of its own")
@pytest.mark.parametrize("as_table", [False, True])
@in_a_fork
def test_a_collection_copies_no_page_of_hidden_records(as_table):
    def copied_by_a_collection():
        if not (pid := os.fork()):
            before = private_bytes(os.getpid())
            gc.collect()
            os._exit(min((private_bytes(os.getpid()) - before) >> 20, 255))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    records = [{"box": [i / 2], "tags": {i}} for i in range(50_000)]
    hidden = hide_records([(records, [records] if as_table else [])])
    assert hidden[0] in hide_records([(records, [])]) and copied_by_a_collection() < 4
    del hidden
    assert copied_by_a_collection() > 10


@in_a_fork
def test_hidden_cycles_are_collected_once_they_are_put_back():
    records, other = [Node() for _ in range(100)], Node()
    alive = [weakref.ref(one) for one in (records[0], records[1], other)]
    hidden, again = hide_records([(records, [])]), hide_records([(records[50:], [])])
    records[1].itself = None
    del records[:2], other
    gc.collect()
    assert [one() is not None for one in alive] == [True, False, False]
    del hidden, again
    gc.collect()
    assert alive[0]() is None and sum(type(one) is Node for one in gc.get_objects()) == 98
