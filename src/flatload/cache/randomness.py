"""Noticing that some code drew random numbers."""

import gc
import random
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 2000
_LONGEST_CONTAINER = 64
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_PASSED_OVER = (type, types.ModuleType, types.FunctionType, random.SystemRandom, torch.Tensor, str, int, float)


class Generators:
    """The three global generators, and those that an object holds near its surface."""

    def __init__(self, holder: object) -> None:
        self._named: list[tuple[str, Any]] = [
            ("Python's random", random),
            ("numpy.random", np.random),
            ("torch's generator", torch.default_generator),
            *((f"a {type(one).__name__} that the dataset holds", one) for one in _held_by(holder)),
        ]

    def watch(self, function: Callable[[], Any]) -> tuple[Any, str | None]:
        """The function's result, and the name of a generator that moved while it ran."""
        before = [_state(generator) for _, generator in self._named]
        result = function()
        moved = (name for (name, one), state in zip(self._named, before, strict=True) if _state(one) != state)
        return result, next(moved, None)


def _held_by(holder: object) -> list[Any]:
    """Long containers are left alone, since looking at their items in a worker would copy them."""
    found, seen, queue = [], {id(holder)}, deque([holder])
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if issubclass(type(value), _PASSED_OVER):
            continue
        if issubclass(type(value), _GENERATORS):
            found.append(value)
        elif not _is_long(value):
            children = [child for child in gc.get_referents(value) if id(child) not in seen]
            seen.update(map(id, children))
            queue += children
    return found


def _is_long(value: Any) -> bool:
    kinds: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
    return any(issubclass(type(value), kind) and kind.__len__(value) > _LONGEST_CONTAINER for kind in kinds)


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _comparable(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    return generator.getstate()


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
