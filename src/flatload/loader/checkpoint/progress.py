"""How far a worker has got, as the training process keeps track of it."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Self

from flatload.objects.state import from_portable, to_portable


@dataclass
class WorkerProgress:
    """Where one worker is: its last snapshot, and the batches that it has made since."""

    snapshot: bytes | None = None
    """Pickled, and None for a worker as it starts."""
    count: int = 0
    indices: list[Any] = field(default_factory=list)
    """One for each of those batches. An iterable dataset's are all alike, so only the first is kept."""
    _saved: dict[str, Any] | None = None

    def advance(self, index: Any, snapshot: bytes | None, *, iterable: bool) -> None:
        if snapshot is not None:
            self.snapshot, self.count, self.indices, self._saved = snapshot, 0, [], None
        else:
            self.count += 1
            if not iterable or not self.indices:
                self.indices.append(index)

    def copy(self) -> Self:
        return type(self)(self.snapshot, self.count, list(self.indices))

    def save(self) -> dict[str, Any]:
        """Frameworks ask after every batch, so nothing is converted twice."""
        if self._saved is None:
            self._saved = {"snapshot": self.snapshot and to_portable(pickle.loads(self.snapshot)), "indices": []}
        converted = self._saved["indices"]
        converted += map(to_portable, self.indices[len(converted) :])
        return {"snapshot": self._saved["snapshot"], "count": self.count, "indices": list(converted)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        saved = from_portable(saved)
        return cls(saved["snapshot"] and pickle.dumps(saved["snapshot"]), saved["count"], saved["indices"])
