"""Saving and restoring RNGs: the three global ones, and those that objects own."""

import array
import contextlib
import pickle
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from flatload.objects import walk
from flatload.objects.walk import ObjectNode

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_ALWAYS_ENTERED = 64
_MOST_ENTERED = 4096


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seed the three global RNGs as torch does in a worker."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(np.random.SeedSequence([worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def get_global_states() -> list[Any]:
    return [_get(random), np.random.get_state(legacy=False), _get(torch.default_generator)]


def set_global_states(states: list[Any]) -> None:
    _set(random, states[0])
    np.random.set_state(states[1])
    _set(torch.default_generator, states[2])


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    states = get_global_states()
    try:
        yield
    finally:
        set_global_states(states)


def _bits(rng: Any) -> Any:
    return getattr(rng, "bit_generator", rng)


def _get(rng: Any) -> Any:
    if isinstance(rng, torch.Generator):
        return rng.get_state().numpy().tobytes()
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    if isinstance(rng, np.random.Generator | np.random.BitGenerator):
        return _bits(rng).state
    version, words, gauss = rng.getstate()
    return version, array.array("I", words).tobytes(), gauss


def _set(rng: Any, state: Any) -> None:
    if isinstance(rng, torch.Generator):
        rng.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    elif isinstance(rng, np.random.Generator | np.random.BitGenerator):
        _bits(rng).state = state
    else:
        rng.setstate((state[0], tuple(array.array("I", state[1])), state[2]))


def _kind(value: Any) -> str | None:
    kind = type(value)
    # A subclass with state of its own, such as SystemRandom, has no state that we know how to save.
    if not issubclass(kind, _KINDS) or (
        issubclass(kind, random.Random) and kind.getstate is not random.Random.getstate
    ):
        return None
    return (
        next(base.__name__ for base in _KINDS[:-1] if issubclass(kind, base))
        if kind is not torch.Generator
        else "torch"
    )


def _make(kind: str, state: Any) -> Any:
    if kind in ("Random", "torch"):
        return random.Random() if kind == "Random" else torch.Generator()
    bits = getattr(np.random, state["bit_generator"])()
    return bits if kind == "BitGenerator" else getattr(np.random, kind)(bits)


def _enter(node: ObjectNode) -> bool:
    """Whether to search a container for RNGs. Long ones of plain data hold none, and reading would copy them."""
    value = node.value
    if type(value) not in (list, tuple, dict):
        return issubclass(type(value), dict) and dict.__len__(value) <= _ALWAYS_ENTERED
    if len(value) <= _ALWAYS_ENTERED:
        return True
    first = next(iter(value.values() if type(value) is dict else value))
    return len(value) <= _MOST_ENTERED and type(first) not in walk.ATOMS and type(first) not in walk.CONTAINERS


class OwnedRngs:
    """The RNGs that some objects hold, at any depth, named by the path to them."""

    def __init__(self, roots: Mapping[str, Any], *, in_worker: bool = False, avoid: Any = None) -> None:
        """With `in_worker`, also include module globals and class attributes, of which a worker has its own copies."""
        self.nodes = walk.walk(roots, _enter, avoid=avoid)
        self._holders: dict[str, Any] = {node.path: node.value for node in self.nodes.values()}
        self._places: list[tuple[str, Any, str, Any]] = []
        for node in self.nodes.values():
            if _kind(node.value) and not _is_global(node.value):
                self._places.append((node.path, node.value, *_home(node)))
        if in_worker:
            classes = {base for node in self.nodes.values() for base in type(node.value).__mro__}
            ambient = {
                f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}": kind for kind in classes
            }
            for name, holder in (walk.namespaces(self.nodes) | ambient).items():
                self._holders[name] = holder
                for key, value in list((holder if isinstance(holder, dict) else vars(holder)).items()):
                    if issubclass(type(value), _KINDS) and _kind(value) and not _is_global(value):
                        self._places.append((f"{name}.{key}", value, name, key))

    def get(self) -> dict[str, Any]:
        states = {}
        for path, found, holder, key in self._places:
            # The dataset may have put a new RNG in the same place since.
            current = _read(self._holders.get(holder), key)
            rng = current if _kind(current) else found
            states[path] = _kind(rng), _get(rng), holder, key
        return states

    def set(self, states: Mapping[str, Any]) -> None:
        present = {path: rng for path, rng, *_ in self._places}
        for path, (kind, state, holder, key) in states.items():
            rng = present.get(path)
            if _kind(rng) != kind:
                # The dataset creates this RNG on first use, which hasn't happened in this process yet.
                if holder not in self._holders or key is None:
                    continue
                rng = _make(kind, state)
                _write(self._holders[holder], key, rng)
                self._places.append((path, rng, holder, key))
            _set(rng, state)


def watch(owned: OwnedRngs, function: Callable[[], Any]) -> tuple[Any, str | None]:
    """Call a function. Return its result, and the name of an RNG that it advanced, if any."""

    def states() -> dict[str, bytes]:
        named = dict(zip(("Python's random", "numpy.random", "torch's generator"), get_global_states(), strict=True))
        return {name: pickle.dumps(state) for name, state in (named | owned.get()).items()}

    before, result, after = states(), function(), states()
    return result, next((name for name in before if before[name] != after[name]), None)


def _is_global(rng: Any) -> bool:
    return any(rng is one for one in (torch.default_generator, random.random.__self__, np.random.rand.__self__))  # type: ignore[attr-defined]


def _home(node: ObjectNode) -> tuple[str, Any]:
    """Return the path of an RNG's holder, and its attribute or key there, if that can be saved."""
    for reference in node.references[:1]:
        if isinstance(reference.store, types.MemberDescriptorType):
            return reference.holder.path, reference.store.__name__
        if isinstance(reference.store, dict | list) and type(reference.key) in (str, int):
            return reference.holder.path, reference.key
    return "", None


def _read(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict):
        return dict.get(holder, key)
    return walk.instance_dict(holder).get(key) if key is not None else None


def _write(holder: Any, key: Any, rng: Any) -> None:
    if issubclass(type(holder), dict | list):
        walk.assign(holder, key, rng)
    elif isinstance(holder, type):
        setattr(holder, key, rng)
    else:
        object.__setattr__(holder, key, rng)
