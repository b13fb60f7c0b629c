"""What a proxy reads from, before it needs the real container."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from flatload.containers.shared_dict import SharedDict
from flatload.containers.shared_list import SharedList, SharedTuple
from flatload.containers.shared_set import SharedSet
from flatload.packing.pack import PackedContainer


def container_over(packed: PackedContainer, kind: type, default: Any = None) -> Any:
    """The shared container that reads like a `kind`. `default` is a defaultdict's factory."""
    if packed.index is None:
        return (SharedTuple if kind is tuple else SharedList)._over(packed.values)
    if packed.values is None:
        return SharedSet._over(packed.index)
    return SharedDict._over(packed.index, packed.values, default)


class PackedDefaultDict:
    """A packed defaultdict, and the keys that reading has added to it."""

    def __init__(self, packed: SharedDict[Any, Any], default_factory: Any) -> None:
        self.added: dict[Any, Any] = {}
        self._packed = packed
        self._default_factory = default_factory

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._packed[key]
        except KeyError:
            if key not in self.added:
                self.added[key] = self._default_factory()
            return self.added[key]

    def get(self, key: Any, default: Any) -> Any:
        return self._packed.get(key, self.added.get(key, default))

    def __contains__(self, key: Any) -> bool:
        return key in self._packed or key in self.added

    def __len__(self) -> int:
        return len(self._packed) + len(self.added)

    def __iter__(self) -> Iterator[Any]:
        return chain(self._packed, self.added)

    def __reversed__(self) -> Iterator[Any]:
        return chain(reversed(self.added), reversed(self._packed))
