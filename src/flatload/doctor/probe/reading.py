"""Evidence of what one process reads in one epoch, in a form that can be compared with another's."""

import contextlib
import pickle
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import monotonic
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload._atoms import ATOMS
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.record import WHOLE_ROWS, Draws, Reading
from flatload.objects import rngs
from flatload.objects.digests import digest
from flatload.objects.walk import instance_dict

_MOST_WORKERS, _MOST_SEARCHING = 4, 2
_MOST_FIELDS = _MOST_RNGS = 8
_VALUES_PER_ROW = 64
_KEPT_HASHES = _FOLLOWED_INDICES = 64
_STREAM_SECONDS = 0.25
# About two of a chunk's numbers are landmarks, and drawing it takes this long.
_CHUNK, _LANDMARK_MASK, _CHUNK_SECONDS = 1 << 15, (1 << 14) - 1, 150e-6
_LEAST_CHUNKS, _MOST_CHUNKS = 8, 512


def _hash(value: Any) -> int:
    return hash(tuple(checksum for _, checksum in digest(value, into_objects=False)))


def _columns(value: Any, name: str = "batch", depth: int = 3) -> Iterator[tuple[str, list[int]]]:
    """Yield each field of a batch, with a hash of each of its rows. A long row is sampled."""
    kind = type(value)
    is_dense = issubclass(kind, torch.Tensor) and value.is_cpu and value.layout == torch.strided and not value.is_nested
    if (is_dense or (kind is np.ndarray and value.dtype.kind in "biuf")) and 0 not in value.shape:
        rows = value.reshape(len(value) if value.ndim else 1, -1)
        rows = rows[:, :: rows.shape[1] // _VALUES_PER_ROW | 1]
        # A NaN's hash is its address.
        yield name, [hash(tuple(row)) for row in (rows.nan_to_num() if is_dense else np.nan_to_num(rows)).tolist()]
    elif kind in ATOMS or not depth or issubclass(kind, torch.Tensor | np.ndarray | np.generic):
        yield name, [_hash(value)]
    elif not issubclass(kind, list | tuple):
        for key, item in list(dict.items(value if issubclass(kind, dict) else instance_dict(value)))[:_MOST_FIELDS]:
            yield from _columns(item, f"{name}[{key!r}]" if type(key) in ATOMS else name, depth - 1)
    elif len(value) > _MOST_FIELDS or all(type(item) in ATOMS for item in value):  # It has an item for each sample.
        yield name, list(map(_hash, value))
    else:
        for position, item in enumerate(value):
            yield from _columns(item, f"{name}[{position}]", depth - 1)


def _rows(batch: Any) -> dict[str, list[int]]:
    """Return the hashes of a batch's rows, by field and whole."""
    columns = dict(list(_columns(batch))[:_MOST_FIELDS])
    if len(set(map(len, columns.values()))) == 1:
        columns[WHOLE_ROWS] = list(map(hash, zip(*columns.values(), strict=True)))
    elif columns:
        columns[WHOLE_ROWS] = [hash(tuple(map(tuple, columns.values())))]
    return columns


def _bit_generator(state: Any) -> Any:
    """Return one of numpy's that is in this state. Python's and torch's are Mersenne Twisters, which it runs faster."""
    if type(state) is not dict:
        is_python = type(state) is tuple
        key = np.frombuffer(state[1], np.uint32, 624) if is_python else np.frombuffer(state, np.uint64, 624, 24)
        # Python keeps the position after the table. torch keeps the count of numbers left, plus one, before it.
        position = struct.unpack_from("I", state[1], -4)[0] if is_python else 625 - struct.unpack_from("i", state, 8)[0]
        state = {"bit_generator": "MT19937", "state": {"key": key.astype(np.uint32), "pos": position}}
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return bits


def _draws(before: Any, after: Any, chunks: int) -> Draws:
    """Describe what a batch has drawn, from the states around it. It can't have been more than `chunks`."""
    bits, following = _bit_generator(before), _bit_generator(after).random_raw(2)
    ends = [zlib.crc32(pickle.dumps(state)) for state in (before, after)]
    count, landmarks = None, list[tuple[int, int]]()
    for start in range(0, chunks * _CHUNK, _CHUNK):
        numbers = bits.random_raw(_CHUNK)
        places = np.flatnonzero(numbers[:-1] & _LANDMARK_MASK == 0)
        rare = (numbers[places] << 18) ^ numbers[places + 1]
        landmarks += zip(rare.tolist(), (start + places).tolist(), strict=True)
        if count is None:
            matches = np.flatnonzero(numbers[:-1] == following[0]).tolist()
            count = next((start + place for place in matches if numbers[place + 1] == following[1]), None)
        if count is not None and start >= count + _LEAST_CHUNKS * _CHUNK:
            break
    return Draws(ends, count, landmarks)


class ReadingWitness:
    """It looks at the first batches, and at all of a stream's if that takes little time."""

    def __init__(self, client: RecorderClient, *, is_wanted: bool) -> None:
        info = torch.utils.data.get_worker_info()
        self._client, self._in_worker = client, info is not None
        self._reading = Reading(monotonic(), worker=info.id if info else 0)
        self._seen: dict[str, Counter[int]] = defaultdict(Counter)
        self._limits: dict[str, int] = {}
        self._rngs: dict[str, tuple[Any, Any]] = {}
        self._batches, self._seconds, self._searched = 0, 0.0, 0.0
        self._has_enough_rows = False
        self.is_done = not (is_wanted and client.open and self._reading.worker < _MOST_WORKERS)

    def made(self, source: Any, index: Any, batch: Any) -> None:
        """`source` has the loader's `dataset` and `collate_fn`."""
        self._batches += 1
        follows = self._in_worker and type(index) is list and type(index[0] if index else None) is int
        low = [(at, i) for at, i in enumerate(index) if type(i) is int and i < _FOLLOWED_INDICES] if follows else []
        if self._has_enough_rows and not low:
            return
        started, reading, dataset = monotonic(), self._reading, source.dataset
        self.is_done = True  # Unless the inspection succeeds.
        with self._client.inspecting(), _torch.plain_tensors():
            if self._batches == 1:
                reading.dataset, reading.order = id(dataset), _hash(index)
            columns = _rows(batch)
            if low and len(rows := columns.get(WHOLE_ROWS, [])) == len(index):
                room = _FOLLOWED_INDICES - len(reading.followed)
                reading.followed += [(i, hash((self._batches, at)), rows[at]) for at, i in low[:room]]
            if not self._has_enough_rows:
                self._count(columns)
            self._seconds += monotonic() - started
            if self._in_worker and reading.worker < _MOST_SEARCHING and self._batches <= 2:
                self._follow_rngs({"dataset": dataset, "collate_fn": source.collate_fn})
            has_time = self._seconds < _STREAM_SECONDS or self._client.credit() > 0
            goes_on = has_time and isinstance(dataset, torch.utils.data.IterableDataset)
            wants_rows = self._seen and (reading.rows < _KEPT_HASHES or goes_on)
            self._has_enough_rows = self._batches >= 2 and not wants_rows
            self.is_done = self._has_enough_rows and not (follows and has_time and self._follows_on())
            if self._has_enough_rows or self._batches.bit_count() == 1:
                self._send()

    def _follows_on(self) -> bool:
        """Whether indices are worth following through the epoch, to learn if an RNG has any effect on their samples."""
        return bool(self._reading.rngs) and len(self._reading.followed) < _FOLLOWED_INDICES

    def ended(self) -> None:
        self.is_done = self._reading.ended = True
        self._send()

    def _count(self, columns: dict[str, list[int]]) -> None:
        """Count the lowest hashes of each field. They are a sample that takes the same rows in every process."""
        self._reading.rows += min((len(rows) for name, rows in columns.items() if name != WHOLE_ROWS), default=0)
        for name, hashes in columns.items():
            if self._batches == 1:
                self._reading.starts[name] = hash(tuple(hashes))
            if name in self._reading.starts:
                seen, limit = self._seen[name], self._limits.get(name, 1 << 63)
                seen.update([one for one in hashes if one <= limit])
                if len(seen) > 2 * _KEPT_HASHES:
                    self._seen[name] = Counter(dict(sorted(seen.items())[:_KEPT_HASHES]))
                    self._limits[name] = max(self._seen[name])

    def _follow_rngs(self, roots: dict[str, Any]) -> None:
        """Find the RNGs after the first batch, which may have made some, and describe those that the second used."""
        if self._batches == 1:
            owned = rngs.OwnedRngs(roots, in_worker=True)
            found = {f"{name}'s global RNG": rng for name, rng in rngs.GLOBAL_RNGS.items()} | owned.by_path()
            for node in owned.nodes.values():
                node.references.clear()  # They form cycles, which would keep the program's objects.
            distinct = {id(rng): (path, rng) for path, rng in reversed(found.items())}
            self._rngs = {path: (rng, rngs.get_state(rng)) for path, rng in reversed(distinct.values())}
            self._searched = monotonic()
            return
        # The batch can't have drawn more numbers than it had time for.
        chunks = min(int((monotonic() - self._searched) / _CHUNK_SECONDS) + 2 * _LEAST_CHUNKS, _MOST_CHUNKS)
        for path, (rng, before) in self._rngs.items():
            has_moved = pickle.dumps(now := rngs.get_state(rng)) != pickle.dumps(before)
            if has_moved and len(self._reading.rngs) < _MOST_RNGS:
                with contextlib.suppress(AttributeError):  # Its kind may not be one of numpy's own.
                    self._reading.rngs[path[:200]] = _draws(before, now, chunks)
        self._rngs = {}

    def _send(self) -> None:
        self._reading.hashes = {name: sorted(seen) for name, seen in self._seen.items() if seen}
        self._reading.distinct = {name: len(seen) / seen.total() for name, seen in self._seen.items() if seen}
        self._client.send("reading", patience=0.1, **vars(self._reading))
