"""Seeding many RNGs at once, in a few microseconds each, and putting them back afterwards.

Users' runs are reproduced from these seeds, so how they are derived can't change.
"""

import contextlib
import functools
import hashlib
import itertools
import pickle
import random
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from flatload.objects import rngs
from flatload.objects.walk import instance_dict

_PACK = struct.Struct("<qqq").pack
_32_BITS, _63_BITS, _128_BITS = (1 << 32) - 1, (1 << 63) - 1, (1 << 128) - 1
_MOST_WATCHED = 128
_PCG_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F


def derive_seed(base_seed: int, place: int, purpose: int) -> int:
    return int.from_bytes(hashlib.blake2s(_PACK(base_seed, place, purpose), digest_size=16).digest())


class _SeededRng(NamedTuple):
    seed: Callable[[Any], Any]
    mask: int
    save: Callable[[], Callable[[], Any]]
    """Returns a function that puts the RNG back as it is now."""


def _save(rng: Any) -> Callable[[], None]:
    return functools.partial(rngs.set_state, rng, rngs.get_state(rng))


def _save_twister(rng: np.random.RandomState, memory: Any) -> Callable[[], None]:
    """numpy's get_state() takes longer than seeding ten samples, so copy the table itself."""
    table = memory.raw
    # Normal deviates are made in pairs. If drawing one leaves the table as it was, it was the spare of a pair.
    spare = rng.standard_normal()
    has_spare = memory.raw == table

    def restore() -> None:
        rng.seed(0)  # It drops any other spare.
        memory.raw = table
        if has_spare:
            rng.set_state({**rng.get_state(legacy=False), "has_gauss": 1, "gauss": spare})

    return restore


def _seed_pcg(bits: Any, state: dict[str, Any], seed: int) -> None:
    state["state"]["state"] = seed
    bits.state = state


def _seed_any(rng: np.random.RandomState, kind: Any, seed: int) -> None:
    rng.set_state({**kind(seed).state, "has_gauss": 0, "gauss": 0.0})


def _describe_python(rng: Any) -> _SeededRng:
    """Python's own seed() is three times as slow as numpy's, and getstate() ten times, so copy the table instead."""
    memory, source = memoryview(rngs.python_twister(rng)).cast("B"), np.random.RandomState(0)
    seed_source, seeded = source.seed, memoryview(rngs.numpy_twister(source._bit_generator)).cast("B")
    table, position = seeded[:-4], seeded[-4:]

    def seed(value: int) -> None:
        seed_source(value)
        memory[:4], memory[4:], rng.gauss_next = position, table, None

    def restore(state: bytes, spare: float | None) -> None:
        memory[:], rng.gauss_next = state, spare

    return _SeededRng(seed, _32_BITS, lambda: functools.partial(restore, bytes(memory), rng.gauss_next))


def _describe(rng: Any) -> _SeededRng:
    if isinstance(rng, torch.Generator):
        return _SeededRng(rng.manual_seed, _63_BITS, lambda: functools.partial(rng.set_state, rng.get_state()))
    if isinstance(rng, random.Random):
        return _describe_python(rng)
    is_legacy = isinstance(rng, np.random.RandomState)
    bits = rng._bit_generator if is_legacy else getattr(rng, "bit_generator", rng)
    save = functools.partial(_save, rng)
    if not is_legacy and type(bits) in (np.random.PCG64, np.random.PCG64DXSM):
        state = {**bits.state, "state": {"inc": _PCG_INCREMENT}, "has_uint32": 0, "uinteger": 0}
        return _SeededRng(functools.partial(_seed_pcg, bits, state), _128_BITS, save)
    legacy = rng if is_legacy else np.random.RandomState(bits)
    if type(bits) is not np.random.MT19937:
        return _SeededRng(functools.partial(_seed_any, legacy, type(bits)), _63_BITS, save)
    return _SeededRng(legacy.seed, _32_BITS, functools.partial(_save_twister, legacy, rngs.numpy_twister(bits)))


def _salt(name: str) -> int:
    return int.from_bytes(hashlib.blake2s(name.encode(errors="replace"), digest_size=16).digest()) | 1


class RngSeeder:
    """Seeds the three global RNGs, and those that some objects own, each with its own seed.

    An RNG's seed depends on the path to it, which is the same in every process. RNGs that are found in equal states get
    equal seeds, since they may be meant to stay in step, as those of an image's and its mask's transforms are.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._salts: dict[str, int] = {}
        self._rngs: list[_SeededRng] = []
        self._calls: list[tuple[Callable[[Any], Any], int, int]] = []
        self.search()

    def __len__(self) -> int:
        return len(self._rngs)

    def search(self) -> list[str]:
        """Find the RNGs again, and return the paths of those that are new."""
        found = rngs.OwnedRngs(self._roots, in_worker=True)
        owned, self._numpys_bits = found.by_path(), np.random.get_bit_generator()  # type: ignore[attr-defined]
        holders = (instance_dict(node.value) for node in found.nodes.values())
        self._holders = list(itertools.islice(filter(None, holders), _MOST_WATCHED))
        self._attributes = sum(map(len, self._holders))
        empty = ((holder, name) for holder in self._holders for name, value in holder.items() if value is None)
        self._empty = list(itertools.islice(empty, _MOST_WATCHED))
        new = [path for path in owned if path not in self._salts]
        by_state: dict[bytes, str] = {}
        for path in new:
            twin = by_state.setdefault(pickle.dumps(rngs.get_state(owned[path])), path)
            self._salts[path] = _salt(twin)
        salted = [(rng, _salt(name)) for name, rng in rngs.GLOBAL_RNGS.items()]
        salted += [(rng, self._salts[path]) for path, rng in owned.items()]
        distinct = {id(getattr(rng, "bit_generator", rng)): (rng, salt) for rng, salt in reversed(salted)}
        self._rngs = [_describe(rng) for rng, _ in distinct.values()]
        self._calls = [(one.seed, salt, one.mask) for one, (_, salt) in zip(self._rngs, distinct.values(), strict=True)]
        return new

    def may_have_more(self) -> bool:
        """Whether one of the nearest objects has gained an attribute, or an RNG in place of None, since the search."""
        filled = [value for holder, name in self._empty if (value := holder.get(name)) is not None]
        return sum(map(len, self._holders)) > self._attributes or any(map(rngs.is_rng, filled))

    def seed(self, seed: int) -> None:
        """`seed` is a result of `derive_seed`."""
        for call, salt, mask in self._calls:
            call(seed * salt >> 64 & mask)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        if np.random.get_bit_generator() is not self._numpys_bits:  # type: ignore[attr-defined]
            self.search()
        restores = [rng.save() for rng in self._rngs]
        try:
            yield
        finally:
            for restore in restores:
                restore()
