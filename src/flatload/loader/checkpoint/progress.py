"""How far a worker has got, as the training process keeps track of it."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Self

from flatload.objects.state import from_portable, to_portable


@dataclass
class WorkerProgress:
    """One worker's position: its last snapshot, and the batches that it has made since."""

    snapshot: bytes | None = None
    """The pickled snapshot, or None if the worker has taken none yet."""
    count: int = 0
    indices: list[Any] = field(default_factory=list)
    """The indices of each batch since the snapshot. An iterable dataset's are all alike, so only one is kept."""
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
        """Return the progress as plain data. Conversions are cached, since frameworks save after every batch."""
        if self._saved is None:
            self._saved = {"snapshot": self.snapshot and to_portable(pickle.loads(self.snapshot)), "indices": []}
        converted = self._saved["indices"]
        converted += map(to_portable, self.indices[len(converted) :])
        return {"snapshot": self._saved["snapshot"], "count": self.count, "indices": list(converted)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        saved = from_portable(saved)
        return cls(saved["snapshot"] and pickle.dumps(saved["snapshot"]), saved["count"], saved["indices"])
