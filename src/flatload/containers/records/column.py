"""Records that are stored by column. Each of a few shapes has its own columns, and the odd records stay pickles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flatload.containers import chunks
from flatload.containers.chunks import ColumnChunk
from flatload.containers.columns import BlobColumn, Column, NumberColumn, Reader
from flatload.containers.records.pickle_tree import Unmade, make_object
from flatload.containers.records.shapes import ReaderCode, Shape


@dataclass(eq=False)
class ShapedColumn(Column):
    """Records of one shape."""

    shape: Shape
    columns: list[Column]
    count: int

    def __len__(self) -> int:
        return self.count

    def _reader(self) -> Reader:
        return ReaderCode(self.columns, make_object).compile(self.shape, self.count)

    @property
    def raw(self) -> Callable[[int], bytes]:
        """A function that gives a record's pickle, and runs none of the user's code."""
        read = ReaderCode(self.columns, Unmade).compile(self.shape, self.count)
        return lambda i: chunks.dumps_plain(read(i))

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        return chunks.join(chunks.PICKLED, map(self.raw, rows))


@dataclass(eq=False)
class MixedColumn(Column):
    """Records of several shapes. Item i is row `rows[i]` of part `tags[i]`."""

    parts: list[ShapedColumn | BlobColumn]
    tags: NumberColumn
    rows: NumberColumn

    def __len__(self) -> int:
        return len(self.tags)

    def _through(self, readers: list[Callable[[int], Any]]) -> Reader:
        tags, rows = self.tags.view(), self.rows.view()
        return lambda i: readers[tags[i]](rows[i])

    def _reader(self) -> Reader:
        return self._through([part.read for part in self.parts])

    def take(self, rows: Iterable[int]) -> ColumnChunk:
        return chunks.join(chunks.PICKLED, map(self._through([part.raw for part in self.parts]), rows))
