"""What `DataLoader.explain()` returns."""

import textwrap
from dataclasses import dataclass

from flatload._errors import printable
from flatload._stable import stable
from flatload.memory.sizes import format_size


@stable
@dataclass(frozen=True)
class HeldData:
    """One large thing that a dataset holds, as a row of `DataLoader.explain()`.

    Attributes:
        path: Where the loader found it, such as "dataset.records".
        items: Its length.
        size: An estimate of the bytes of its Python objects, which a worker copies by reading them.
        how: "copied on read", "packed" or "not shared".
        reason: Why it isn't shared, or why only in part. Empty if all of it is shared.
        advice: What to do about that.

    Example:
        >>> loader = flatload.DataLoader([{number} for number in range(10_000)], num_workers=2)
        >>> row = loader.explain().rows[0]
        >>> row.path, row.items
        ('dataset', 10000)
    """

    path: str
    items: int
    size: int
    how: str
    reason: str = ""
    advice: str = ""


@stable
@dataclass(frozen=True, repr=False)
class SharingReport:
    """How a loader shares its dataset between workers. Print it.

    Attributes:
        rows: A `HeldData` for each large thing that the dataset holds, largest first.
        note: What holds for the loader as a whole, such as that it has no workers.

    Example:
        >>> print(flatload.DataLoader(range(10)).explain())
        This loader has no worker processes, so nothing is copied.
    """

    rows: tuple[HeldData, ...] = ()
    note: str = ""

    def __repr__(self) -> str:
        shown, lines = self.rows[:_MOST_SHOWN], []
        for row in shown:
            lines.append(f"{printable(row.path)}: {row.items:,} items, about {format_size(row.size)}, {row.how}")
            if row.reason:
                text = f"{'Because' if row.how == 'not shared' else 'But'} {printable(row.reason)}. {row.advice}"
                lines += textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="    ")
        if rest := self.rows[_MOST_SHOWN:]:
            lines.append(
                f"And {len(rest):,} smaller ones, of about {format_size(sum(row.size for row in rest))} in all."
            )
        return "\n".join(filter(None, [*lines, self.note]))


_MOST_SHOWN = 12
