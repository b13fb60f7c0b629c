"""Evidence of what one process reads in one epoch, in a form that can be compared with another's."""

import contextlib
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from time import monotonic
from typing import Any

import numpy as np
import torch

from flatload import _torch
from flatload._atoms import ATOMS
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.record import WHOLE_ROWS, Reading
from flatload.objects import rngs
from flatload.objects.digests import digest
from flatload.objects.walk import instance_dict

_MOST_WORKERS, _MOST_SEARCHING = 4, 2
_MOST_FIELDS = _MOST_RNGS = 8
_VALUES_PER_ROW = 64
_KEPT_HASHES = 64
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


def _landmarks(state: Any, chunks: int, until: Set[int] = frozenset()) -> list[int]:
    """Return a hash of an RNG's state, and the rare numbers among those that it will draw next, up to any in `until`.

    Two RNGs that go through the same sequence have landmarks in common, even if one has drawn somewhat more.
    """
    if type(state) is not dict:  # Python's and torch's are Mersenne Twisters, which numpy runs faster.
        is_python = type(state) is tuple
        table = np.frombuffer(state[1], np.uint32, 624) if is_python else np.frombuffer(state, np.uint64, 624, 24)
        state = {"bit_generator": "MT19937", "state": {"key": table.astype(np.uint32), "pos": 624}}
    found = [zlib.crc32(pickle.dumps(state))]
    with contextlib.suppress(AttributeError):  # Its kind may not be one of numpy's own.
        bits = getattr(np.random, state["bit_generator"])(0)
        bits.state = state
        for _ in range(chunks):
            if not until.isdisjoint(found[-16:]):
                break
            numbers = bits.random_raw(_CHUNK)
            places = np.flatnonzero(numbers[:-1] & _LANDMARK_MASK == 0)
            found += ((numbers[places] << 18) ^ numbers[places + 1]).tolist()
    return found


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
        self.is_done = not (is_wanted and client.open and self._reading.worker < _MOST_WORKERS)

    def made(self, source: Any, index: Any, batch: Any) -> None:
        """`source` has the loader's `dataset` and `collate_fn`."""
        started, reading, dataset = monotonic(), self._reading, source.dataset
        is_stream, self._batches = isinstance(dataset, torch.utils.data.IterableDataset), self._batches + 1
        self.is_done = True  # Unless the inspection succeeds.
        with self._client.inspecting(), _torch.plain_tensors():
            if self._batches == 1:
                reading.dataset, reading.order = id(dataset), _hash(index)
            self._add_rows(batch)
            self._seconds += monotonic() - started
            if self._in_worker and reading.worker < _MOST_SEARCHING and self._batches <= 2:
                self._follow_rngs({"dataset": dataset, "collate_fn": source.collate_fn})
            goes_on = is_stream and (self._seconds < _STREAM_SECONDS or self._client.credit() > 0)
            self.is_done = self._batches >= 2 and reading.rows >= _KEPT_HASHES and not goes_on
            self.is_done |= self._batches >= 2 and not self._seen
            if self.is_done or self._batches.bit_count() == 1:
                self._send()

    def ended(self) -> None:
        self.is_done = self._reading.ended = True
        self._send()

    def _add_rows(self, batch: Any) -> None:
        """Count the lowest hashes of each field. They are a sample that takes the same rows in every process."""
        columns = dict(list(_columns(batch))[:_MOST_FIELDS])
        if len(set(map(len, columns.values()))) == 1:
            columns[WHOLE_ROWS] = list(map(hash, zip(*columns.values(), strict=True)))
        elif columns:
            columns[WHOLE_ROWS] = [hash(tuple(map(tuple, columns.values())))]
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
                later = _landmarks(now, _LEAST_CHUNKS)
                earlier = _landmarks(before, chunks, set(later[-2:]))
                self._reading.rngs[path[:200]] = earlier, later
        self._rngs = {}

    def _send(self) -> None:
        self._reading.hashes = {name: sorted(seen) for name, seen in self._seen.items() if seen}
        self._reading.distinct = {name: len(seen) / seen.total() for name, seen in self._seen.items() if seen}
        self._client.send("reading", patience=0.1, **vars(self._reading))
