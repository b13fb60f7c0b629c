"""Sending heap snapshots, and looking among the uncollected garbage for the growth that they don't explain.

It uses the collector's rule: a group of objects is garbage if all the references to its members come from members.
"""

import ctypes
import gc
import os
import sys
from collections import Counter
from typing import Any

from flatload import _torch
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.probe.heap.sizes import SizeEstimator
from flatload.doctor.probe.heap.snapshot import kind_name
from flatload.memory import heap
from flatload.memory.usage import anonymous_bytes
from flatload.objects.sizes import spread

_MOST_OBJECTS = 20_000
_MOST_ESTIMATED = 2000
_LONG = 10_000
_WORTH_A_LOOK = 16 << 20
_WORTH_A_DEEP_LOOK = 96 << 20
_BYTES_PER_BLOCK = 64
_PLUMBING = frozenset({"dict", "list", "tuple", "cell", "set"})


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("_before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("_after", ctypes.c_size_t))


if _mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None):
    _mallinfo2.restype = _MallocInfo


class SnapshotSender:
    def __init__(self, client: RecorderClient) -> None:
        self._client = client
        self._deep_at = _WORTH_A_DEEP_LOOK
        self._baseline: int | None = None

    def send(self, holdings: list[dict[str, Any]], *, grown: int = 0, thorough: bool = True, **fields: int) -> None:
        """`grown` is what the process has gained so far. Before the first snapshot, that may be garbage too."""
        anonymous, idle = anonymous_bytes(os.getpid()), _mallinfo2().free if _mallinfo2 else 0
        fields |= {"anonymous": anonymous, "blocks": sys.getallocatedblocks(), "idle_heap": idle}
        self._client.send("snapshot", holdings=holdings, **fields)
        held = sum(holding["total"] * (holding["parent"] is None) - holding["shared"] for holding in holdings)
        if self._baseline is None:
            self._baseline = anonymous - idle - held - grown
        growth = anonymous - idle - held - self._baseline
        if growth < _WORTH_A_LOOK:
            return
        size, types = find_garbage(old=False)
        if thorough and size < growth / 2 and growth >= self._deep_at:
            self._deep_at = growth * 2
            # Listing the oldest generation touches all of it, which copies pages that are shared since a fork.
            if not heap.is_shared(_WORTH_A_LOOK) or sys.getallocatedblocks() * _BYTES_PER_BLOCK < growth:
                size, types = find_garbage(old=True)
        if size:
            self._client.send("garbage", size=size, types=types, share=min(size / growth, 1))


def _counts(objects: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, objects))


def _referents(value: Any) -> list[Any]:
    # Skip long containers, since listing touches every item. Their items then count as reachable.
    return [] if type(value) in (list, tuple, dict, set) and len(value) > _LONG else gc.get_referents(value)


def find_garbage(*, old: bool) -> tuple[int, list[str]]:
    """Return the bytes that the newest garbage holds, and its commonest types."""
    objects: list[Any] = []
    for generation in (2, 1, 0) if old else (1, 0):
        objects += gc.get_objects(generation)[-_MOST_OBJECTS:]
    ours = _counts([[]])[0]
    outside = {id(value): count - ours for value, count in zip(objects, _counts(objects), strict=True)}
    outside.pop(id(objects), None)
    edges = {id(value): [id(part) for part in _referents(value)] for value in objects if id(value) in outside}
    for parts in edges.values():
        for key in parts:
            if key in outside:
                outside[key] -= 1
    stack = [key for key, count in outside.items() if count > 0]
    while stack:
        stack += edges.pop(stack.pop(), ())
    garbage = [value for value in objects if id(value) in edges]
    objects.clear()  # The list contains itself, which is a cycle.
    if not garbage:
        return 0, []
    chosen = [garbage[position] for position in spread(len(garbage), _MOST_ESTIMATED)]
    estimator = SizeEstimator(outside, samples=16)
    with _torch.plain_tensors():
        sizes = [estimator.estimate(value, alone=True).size for value in chosen]
    names = Counter(_name(value) for value in _near(chosen, sizes, edges, {id(value): value for value in garbage}))
    types = [name for name, _ in names.most_common() if name not in _PLUMBING] or list(names)
    return int(sum(sizes) * len(garbage) / len(chosen)), types[:4]


def _name(value: Any) -> str:
    return f"function {value.__qualname__}" if type(value) is type(_name) else kind_name(type(value))


def _near(chosen: list[Any], sizes: list[float], edges: dict[int, list[int]], garbage: dict[int, Any]) -> list[Any]:
    """Return the largest pieces of garbage and the garbage that refers to them, leaving out unrelated cycles."""
    holders: dict[int, list[int]] = {}
    for key, parts in edges.items():
        for part in parts:
            holders.setdefault(part, []).append(key)
    mean = sum(sizes) / len(sizes)
    stack = [id(value) for value, size in zip(chosen, sizes, strict=True) if size >= mean]
    found: dict[int, Any] = {}
    while stack:
        if (key := stack.pop()) not in found:
            found[key] = garbage[key]
            stack += holders.get(key, ())
    return list(found.values())
