"""Noticing that ranks each hold the same large data: `describe` runs in each rank, and `advice` in the monitor."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from flatload._signals import suppress
from flatload.memory.usage import memory_totals

_LARGE = 64 << 20
_MOST_LINES = 3


def describe(dataset: Any) -> dict[str, Any] | None:
    """In a rank of several: the sizes and sampled contents of what a dataset holds, if that is much."""
    from flatload.distributed import ranks

    rank, size = ranks.place()
    if size == 1:
        return None
    from flatload.doctor.probe.heap.snapshot import HeapSnapshotBuilder

    with suppress(Exception):  # torch's loader never looks, so nothing that is found here may end a run.
        builder = HeapSnapshotBuilder()
        builder.add({("", "dataset"): dataset})
        holdings = builder.holdings()
        if (private := sum(one["size"] - one["shared"] for one in holdings)) < _LARGE:
            return None
        if private > 1.25 * memory_totals(os.getpid())["Private_Dirty"]:  # A forked rank shares it with its parent.
            return None
        builder.add_addresses(holdings)
        parts = {
            one["path"]: (one["size"] - one["shared"], one["length"], one["fingerprint"])
            for one in holdings
            if "fingerprint" in one
        }
        holder, classes = max(holdings, key=lambda one: one["size"] - one["shared"]), []
        while holder["parent"] is not None:
            holder = holdings[holder["parent"]]
            classes.append(holder["kind"].rpartition(".")[2])
        script = getattr(sys.modules["__main__"], "__file__", None) or ""
        return {"rank": rank, "parts": parts, "classes": classes, "script": script and os.path.abspath(script)}
    return None


def advice(descriptions: Sequence[dict[str, Any] | None]) -> Iterator[str]:
    """Compare one loader's descriptions. Contents are compared too, since ranks' own shards may match in size."""
    from flatload.memory.sizes import format_size

    ranks = list({one["rank"]: one for one in descriptions if one}.values())
    if len(ranks) < 2:
        return
    first = ranks[0]
    same = {
        path: size
        for path, (size, *contents) in first["parts"].items()
        if all(one["parts"].get(path, [0])[1:] == contents for one in ranks)
    }
    if sum(same.values()) < _LARGE:
        return
    largest = max(same, key=same.__getitem__) + " and more" * (len(same) > 1)
    yield (
        f"Each of {len(ranks)} ranks holds the same {largest}, of about {format_size(sum(same.values()))}. To hold it "
        f"once on each machine, import flatload and build it like this, with nothing inside that depends on the rank:"
    )
    is_whole = len(same) == len(first["parts"]) and first["classes"]
    if not is_whole:
        yield "  data = flatload.once_per_node(load_data)"
    else:
        yield from _rewritten(first["script"], first["classes"]) or [
            f"  dataset = flatload.once_per_node(lambda: {first['classes'][-1]}(...))"
        ]


def _rewritten(script: str, classes: list[str]) -> list[str]:
    """The script's own assignments that construct the innermost of these classes that it names."""
    import ast

    with suppress(OSError, SyntaxError, ValueError), open(script, "rb") as file:
        assignments = [node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Assign)]
        for name in classes:
            if lines := [
                f"  {ast.unparse(node.targets[0])} = flatload.once_per_node(lambda: {ast.unparse(node.value)})"
                f"  # {os.path.basename(script)}, line {node.lineno}"
                for node in assignments
                if isinstance(node.value, ast.Call) and ast.unparse(node.value.func).rpartition(".")[2] == name
            ]:
                return lines[:_MOST_LINES]
    return []
