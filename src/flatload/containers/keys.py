"""Indexing keys that may repeat, the way dict and set treat them: the first key stays, with the last value."""

import numpy as np

from flatload.containers.columns import Column, NumberColumn, PickedColumn
from flatload.containers.index import KeyHashes, KeyIndex
from flatload.containers.writer import stream, write_column
from flatload.memory.arena import Arena


def index_distinct(keys: Column, arena: Arena, *values: Column) -> tuple[KeyIndex, *tuple[Column, ...]]:
    """Index `keys`, which lie in `arena`. If any repeat, the keys and `values` are stored again without them."""
    hashes = KeyHashes.of(keys)
    last = None
    for first, position in hashes.repeats(keys):
        if last is None:
            last = np.arange(len(keys))
        last[first], last[position] = position, -1
    if last is None:
        return KeyIndex.build(keys, arena, hashes), *values

    kept, scratch, arena = np.flatnonzero(last >= 0), Arena(), Arena()
    keys = write_column(stream(PickedColumn(keys, NumberColumn.of_indices(scratch, kept))), arena)
    rows = NumberColumn.of_indices(scratch, last[kept])
    index = KeyIndex.build(keys, arena, KeyHashes(hashes.values[kept], hashes.portable))
    return index, *(write_column(PickedColumn(column, rows).chunks(), arena) for column in values)
