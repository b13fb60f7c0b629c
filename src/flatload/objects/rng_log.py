"""A record of the global RNGs, for an iterator that shares them with the training loop.

A sampler, or a stream without workers, may draw from them at any step, and the model draws in between. To make the same
steps again without the model, each needs the states that it found. A state is kept only where a step used an RNG that
something else had used since the last such step.
"""

import ctypes
import functools
import random
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from flatload.objects import rngs
from flatload.objects.seeding import RngSeeder, derive_seed
from flatload.objects.state import from_portable, to_portable

T = TypeVar("T")
_PYTHON, _NUMPY, _TORCH = range(3)
_MOST_BYTES = 4 << 20  # For each RNG.
_ENTRY_BYTES = 256
_TORCH_HEADER = 24
# getstate() takes longer than many a step.
_PYTHON_RNG = rngs.python_twister(rngs.GLOBAL_RNGS["random"])
_twister_memory = functools.lru_cache(1)(rngs.numpy_twister)


def _fingerprints() -> tuple[Any, Any, bytes]:
    """For each RNG, something quick to get that changes when it is used."""
    bits, torchs = np.random.get_bit_generator(), torch.default_generator.get_state()  # type: ignore[attr-defined]
    numpys = _twister_memory(bits).raw if type(bits) is np.random.MT19937 else to_portable(bits.state)
    return _PYTHON_RNG[:16], numpys, ctypes.string_at(torchs.data_ptr(), torchs.nbytes)


def _split_state(which: int, fingerprint: Any) -> tuple[bytes | None, Any]:
    """Return an RNG's table, which changes only every 624 draws, and the rest of its state."""
    if which == _TORCH:
        return fingerprint[_TORCH_HEADER:], fingerprint[:_TORCH_HEADER]
    if which == _PYTHON:
        version, words, gauss = rngs.compact(random.getstate())
        return words[:-4], (version, words[-4:], gauss)
    state = np.random.get_state(legacy=False)
    key = state["state"].pop("key") if state["bit_generator"] == "MT19937" else None
    return None if key is None else key.tobytes(), to_portable(state)


def _join_state(which: int, table: Any, rest: Any) -> Any:
    if which == _TORCH:
        return rest + table
    if which == _PYTHON:
        return rest[0], table + rest[1], rest[2]
    state = from_portable(rest)
    if table is not None:
        state["state"]["key"] = np.frombuffer(table, np.uint32)
    return state


class GlobalRngLog:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.exact_from: int = saved["exact from"] if saved else 0
        """The first step from which on no state has been dropped."""
        self._kept: list[deque[tuple[int, Any, Any]]] = [deque(), deque(), deque()]
        self._sizes = [0, 0, 0]
        self._left: list[Any] = [None] * 3
        """Each RNG's fingerprint after the last step that used it."""
        self._seen: list[tuple[Any, Any]] = [(None, None)] * 3
        """Each RNG's fingerprint and state, when it was last found changed by something else."""
        for which, entries in enumerate(saved["states"] if saved else ()):
            for entry in entries:
                self._keep(which, *entry)

    def record(self, step: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function that makes a step."""
        before = _fingerprints()
        for which, fingerprint in enumerate(before):
            if fingerprint != self._seen[which][0] and fingerprint != self._left[which]:
                self._seen[which] = fingerprint, _split_state(which, fingerprint)
        try:
            return function(*arguments)
        finally:
            if (after := _fingerprints()) != before:
                for which in range(3):
                    if after[which] != before[which]:
                        if before[which] != self._left[which]:
                            self._keep(which, step, *self._seen[which][1])
                        self._left[which] = after[which]

    def _keep(self, which: int, step: int, table: bytes | None, rest: Any) -> None:
        kept = self._kept[which]
        is_known = bool(kept) and kept[-1][1] == table
        kept.append((step, kept[-1][1] if is_known else table, rest))
        self._sizes[which] += _ENTRY_BYTES + (0 if is_known else len(table or b""))
        while self._sizes[which] > _MOST_BYTES:
            _, dropped, _ = kept.popleft()
            self._sizes[which] -= _ENTRY_BYTES + (0 if dropped is kept[0][1] else len(dropped or b""))
            self.exact_from = max(self.exact_from, kept[0][0])

    def save(self) -> dict[str, Any]:
        """Return the record as plain data."""
        return {"exact from": self.exact_from, "states": list(map(list, self._kept))}

    def replayer(self, steps: int) -> Callable[[int], None]:
        """Forget the steps after these. Return a function that, given a step, sets the RNGs as that step found them."""
        for kept in self._kept:
            while kept and kept[-1][0] > steps:
                kept.pop()
        by_step = [{step: state for step, *state in kept} for kept in self._kept]

        def prepare(step: int) -> None:
            for which, states in enumerate(by_step):
                if step in states:
                    rngs.set_global_state(which, _join_state(which, *states[step]))

        return prepare


class SeededSteps:
    """Takes a log's place where steps mustn't depend on the training loop: it seeds the global RNGs for each."""

    exact_from = 0

    def __init__(self, seed: int) -> None:
        self._seed, self._seeder = seed, RngSeeder({})

    def record(self, step: int, function: Callable[..., T], *arguments: Any) -> T:
        with self._seeder.preserved():
            self._prepare(step)
            return function(*arguments)

    def _prepare(self, step: int) -> None:
        if step > 1:  # The first step is made as `iter()` is called, on the RNGs as it finds them.
            self._seeder.seed(derive_seed(self._seed, -step, 0))

    def save(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def replayer(self, steps: int) -> Callable[[int], None]:
        return self._prepare
