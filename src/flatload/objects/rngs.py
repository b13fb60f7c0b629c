"""Saving and restoring RNGs: the three global ones, and those that objects own."""

import array
import contextlib
import ctypes
import functools
import itertools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from flatload.objects import walk
from flatload.objects.code import CodeFollower, is_foundation, package_of
from flatload.objects.walk import ObjectNode

try:
    from flatload.objects import _peek

    _CAN_PEEK = True
except ImportError:  # It wasn't built.
    _CAN_PEEK = False

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_ALWAYS_ENTERED = 64
_MOST_COMPARED = 4096
_EXAMPLES = 4
_TWISTER = ctypes.c_char * (4 * 625)
_CONTAINERS = (list, tuple, dict, deque, np.ndarray)
GLOBAL_RNGS: dict[str, Any] = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seed the three global RNGs as torch does in a worker."""
    random.seed(base_seed + worker_id)
    # For each kind of device, torch formats the call stack, which reads over a megabyte of source into every worker.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(base_seed + worker_id)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit
    np.random.seed(np.random.SeedSequence([worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def get_global_states() -> list[Any]:
    return [get_state(random), np.random.get_state(legacy=False), get_state(torch.default_generator)]


def set_global_states(states: list[Any]) -> None:
    for which, state in enumerate(states):
        set_global_state(which, state)


def set_global_state(which: int, state: Any) -> None:
    """Set the RNG at one position of `get_global_states`."""
    if which == 1:
        np.random.set_state(state)
    else:
        set_state(torch.default_generator if which else random, state)


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    states = get_global_states()
    try:
        yield
    finally:
        set_global_states(states)


def python_twister(rng: random.Random) -> Any:
    """Return the memory of a Mersenne Twister's position and then its table."""
    return _memory_of(rng, id(rng) + object.__basicsize__)


def numpy_twister(bits: np.random.BitGenerator) -> Any:
    """Return the memory of an MT19937's table and then its position."""
    return _memory_of(bits, bits.ctypes.state_address)


def _memory_of(owner: Any, address: int) -> Any:
    memory: Any = _TWISTER.from_address(address)
    memory.owner = owner
    return memory


def _bits(rng: Any) -> Any:
    return getattr(rng, "bit_generator", rng)


def get_state(rng: Any) -> Any:
    if isinstance(rng, torch.Generator):
        return rng.get_state().numpy().tobytes()
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    if isinstance(rng, np.random.Generator | np.random.BitGenerator):
        return _bits(rng).state
    return compact(rng.getstate())


def compact(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the state of a `random.Random` in the form in which it is saved."""
    version, words, gauss = state
    return version, array.array("I", words).tobytes(), gauss


def set_state(rng: Any, state: Any) -> None:
    if isinstance(rng, torch.Generator):
        rng.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(rng, np.random.RandomState):
        rng.set_state(state)
    elif isinstance(rng, np.random.Generator | np.random.BitGenerator):
        _bits(rng).state = state
    else:
        rng.setstate((state[0], tuple(array.array("I", state[1])), state[2]))


def is_rng(value: Any) -> bool:
    return issubclass(type(value), _KINDS)


def _kind(value: Any) -> str | None:
    """Return the name under which an RNG's state is saved, or None if it isn't one whose state can be."""
    kind = type(value)
    if not issubclass(kind, _KINDS):
        return None
    if issubclass(kind, torch.Generator):
        # Reading the state of one on a GPU would kill a forked worker, which can't draw from it either.
        return "torch" if value.device.type == "cpu" else None
    # A subclass with state of its own, such as SystemRandom, has no state that we know how to save.
    if issubclass(kind, random.Random) and kind.getstate is not random.Random.getstate:
        return None
    return next(base.__name__ for base in _KINDS if issubclass(kind, base))


def can_make(rng: Any) -> bool:
    """`make` knows no subclasses but numpy's own."""
    return package_of(type(rng).__module__) in ("random", "numpy", "torch")


def make(kind: str, state: Any) -> Any:
    """Return an RNG that can take this state."""
    if kind in ("Random", "torch"):
        return random.Random() if kind == "Random" else torch.Generator()
    bits = getattr(np.random, state["bit_generator"])()
    return bits if kind == "BitGenerator" else getattr(np.random, kind)(bits)


def is_unused(kind: str, state: Any) -> bool:
    """Whether a state is known to be as seeding left it, like that of a client's RNG for retries that never came."""
    if kind == "torch":
        set_state(rng := torch.Generator(), state)
        return bool(get_state(torch.Generator().manual_seed(rng.initial_seed())) == state)
    # Seeding gives a Mersenne Twister this first word, and the first draw replaces it.
    return kind == "Random" and array.array("I", state[1])[0] == 1 << 31


def _length(container: Any) -> int:
    return 0 if isinstance(container, np.ndarray) and container.dtype != object else walk.length_of(container)


def is_short(node: ObjectNode) -> bool:
    return not issubclass(type(node.value), set | frozenset) and 0 < _length(node.value) <= _ALWAYS_ENTERED


def _some_items(container: Any, count: int) -> list[Any]:
    """Return up to about `count` items: evenly spaced where the container can be indexed, or else from its two ends."""
    if (base := walk.base_of(container)) in (dict, deque):
        values = dict.values(container) if base is dict else container
        return [item for end in (values, reversed(values)) for item in itertools.islice(end, count // 2)]
    length = _length(container)
    read = functools.partial(base.__getitem__, container) if base else container.flat.__getitem__
    return [read(place) for place in (*range(0, length, length // count + 1), length - 1)]


def _may_lead_to_rngs(container: Any) -> bool:
    """A first look, which copies no page. It covers all that `_may_hold_rngs` would look at."""
    return _peek.may_lead_to(container, _KINDS, _MOST_COMPARED, _ALWAYS_ENTERED)


def _may_hold_rngs(node: ObjectNode) -> bool:
    """Whether to search a container. Reading all of a long one would copy it, so a sample of its items decides."""
    if not (length := _length(node.value)):
        return False
    if length <= _ALWAYS_ENTERED:
        return True
    if _CAN_PEEK and not _may_lead_to_rngs(node.value):
        return False
    items = _some_items(node.value, _MOST_COMPARED + 2 if length <= _MOST_COMPARED else _ALWAYS_ENTERED)
    # Items of one type are probably alike, so a few of each type are searched.
    by_type: dict[type, list[Any]] = {}
    for item in items:
        by_type.setdefault(type(item), []).append(item)
    examples = [item for alike in by_type.values() for item in alike[:: len(alike) // _EXAMPLES + 1] + alike[-1:]]
    roots = {str(place): item for place, item in enumerate(examples)}
    found = walk.walk(roots, is_short, avoid=node.value, containers=_CONTAINERS, most=_MOST_COMPARED)
    # Each record may refer to the dataset, and so to its RNG. That one needs no search.
    rngs = {id(one.value) for one in found.values() if is_rng(one.value)}
    return bool(rngs) and not rngs <= _held_by(node)


def _held_by(node: ObjectNode) -> set[int]:
    """Return the ids of what a container's holders reach without it."""
    holders = {str(place): reference.holder.value for place, reference in enumerate(node.references)}
    return set(walk.walk(holders, is_short, avoid=node.value, containers=_CONTAINERS, most=_MOST_COMPARED))


def _search(roots: Mapping[str, Any], avoid: Any) -> dict[int, ObjectNode]:
    entered = 0

    def enter(node: ObjectNode) -> bool:
        nonlocal entered
        wanted = _may_hold_rngs(node)
        entered += _length(node.value) if wanted and not is_short(node) else 0
        return wanted

    # An installed package's code leads to all of that package, and to RNGs that it keeps for purposes of its own.
    search = functools.partial(
        walk.walk, roots, enter, avoid=avoid, through_code=True, into_packages=False, containers=_CONTAINERS
    )
    nodes = search()
    # The walk's limit is meant for a dataset that refers to the whole program, not for one with very many RNGs.
    return search(most=walk.MOST_NODES + 100 * entered) if entered and len(nodes) >= walk.MOST_NODES else nodes


class OwnedRngs:
    """The RNGs that some objects hold or that their code names, at any depth, named by the path to them."""

    def __init__(self, roots: Mapping[str, Any], *, in_worker: bool = False, avoid: Any = None) -> None:
        """With `in_worker`, also include all globals of the objects' modules, of which a worker has its own copies."""
        self.nodes: dict[int, ObjectNode]
        self._holders: dict[str, Any]
        self._places: list[tuple[str, Any, str, Any]]
        if in_worker and avoid is None and InheritedSearch.current and (known := InheritedSearch.current.result(roots)):
            self.nodes, self._holders, self._places = known.nodes, known._holders, list(known._places)
        else:
            self._find(roots, in_worker, avoid)

    def _find(self, roots: Mapping[str, Any], in_worker: bool, avoid: Any) -> None:
        self.nodes = _search(roots, avoid)
        self._holders = {node.path: node.value for node in self.nodes.values()}
        self._places = []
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
                # Reading all that they hold would copy megabytes.
                if is_foundation(name.partition(":")[0]) or (_CAN_PEEK and not _peek.holds_instance(holder, _KINDS)):
                    continue
                for key, value in list((holder if isinstance(holder, dict) else vars(holder)).items()):
                    if issubclass(type(value), _KINDS) and _kind(value) and not _is_global(value):
                        self._places.append((f"{name}.{key}", value, name, key))

    def by_path(self) -> dict[str, Any]:
        return {path: rng for path, rng, *_ in self._places}

    def holder_at(self, path: str) -> Any:
        return self._holders.get(path)

    def get(self) -> dict[str, Any]:
        states = {}
        for path, found, holder, key in self._places:
            # The dataset may have put a new RNG in the same place since.
            current = _read(self._holders.get(holder), key)
            rng = current if _kind(current) else found
            states[path] = _kind(rng), get_state(rng), holder, key if can_make(rng) else None
        return states

    def set(self, states: Mapping[str, Any], *, create: bool = True) -> None:
        present = self.by_path()
        for path, (kind, state, holder, key) in states.items():
            rng = present.get(path)
            if _kind(rng) != kind:
                # The dataset creates this RNG on first use, which hasn't happened in this process yet.
                if not create or holder not in self._holders or key is None:
                    continue
                rng = make(kind, state)
                _write(self._holders[holder], key, rng)
                self._places.append((path, rng, holder, key))
            set_state(rng, state)


class InheritedSearch:
    """A search that is made before a fork, and serves the workers for as long as nothing that it read has changed.

    Each worker would copy a megabyte of pages by searching for itself.
    """

    current: ClassVar["InheritedSearch | None"] = None
    """In a forked worker, the one that was made for it."""

    def __init__(self, roots: Mapping[str, Any], unheld: Iterable[Any] = ()) -> None:
        """It must not hold the items of the containers in `unheld`, and gives up if it would have to."""
        self._roots = {name: id(root) for name, root in roots.items()}
        self._found: OwnedRngs | None = None
        self._read: list[Any] = []
        self._sampled: list[Any] = []
        if not _CAN_PEEK:
            return
        found = OwnedRngs(roots, in_worker=True)
        sampled = {key: node.value for key, node in found.nodes.items() if _was_only_sampled(node)}
        if all(key in sampled or key not in found.nodes for key in map(id, unheld)):
            self._found, self._sampled = found, list(sampled.values())
            self._read = [one for key, one in _read_by_search(found.nodes).items() if key not in sampled]
            self._outline = _peek.outline_of(self._read, _KINDS)

    def result(self, roots: Mapping[str, Any]) -> OwnedRngs | None:
        if self._found is None or self._roots != {name: id(root) for name, root in roots.items()}:
            return None
        if _peek.outline_of(self._read, _KINDS) != self._outline or any(map(_may_lead_to_rngs, self._sampled)):
            self._found, self._read, self._sampled = None, [], []  # They may hold what the dataset has let go of.
        return self._found


def _was_only_sampled(node: ObjectNode) -> bool:
    is_long = issubclass(type(node.value), _CONTAINERS) and _length(node.value) > _ALWAYS_ENTERED
    return is_long and not _may_hold_rngs(node)


def _read_by_search(nodes: Mapping[int, ObjectNode]) -> dict[int, Any]:
    """By id, the objects whose references decide what a search in a worker finds."""
    values = [node.value for node in nodes.values() if not issubclass(type(node.value), set | frozenset)]
    kinds = {id(kind): kind for value in values for kind in (type(value), value) if issubclass(type(kind), type)}
    follower = CodeFollower(into_packages=False)
    read = itertools.chain(
        values,
        map(walk.instance_dict, values),
        (cell for value in values if type(value) is types.FunctionType for cell in value.__closure__ or ()),
        (base for kind in kinds.values() for base in kind.__mro__ if not is_foundation(base.__module__)),
        (store for value in values for _, store, _, _ in follower.children(value) if store is not None),
        (namespace for name, namespace in walk.namespaces(nodes).items() if not is_foundation(name)),
    )
    return {id(one): one for one in read}


def watch(owned: OwnedRngs, function: Callable[[], Any]) -> tuple[Any, str | None]:
    """Call a function. Return its result, and the name of an RNG that it advanced, if any."""

    def states() -> dict[str, bytes]:
        named = dict(zip(("Python's random", "numpy.random", "torch's generator"), get_global_states(), strict=True))
        return {name: pickle.dumps(state) for name, state in (named | owned.get()).items()}

    before, result, after = states(), function(), states()
    return result, next((name for name in before if before[name] != after[name]), None)


def _is_global(rng: Any) -> bool:
    return any(rng is one for one in GLOBAL_RNGS.values())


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
