"""torchdata's StatefulDataLoader with flatload's options, for a framework that was told to build that class."""

from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from flatload._stable import stable
from flatload.integrations.frameworks import stateful_iterator


@stable
class StatefulLoader(StatefulDataLoader):  # type: ignore[misc]
    """Its order and its state stay torchdata's. It needs workers, and no `install()`."""

    _has_flatload_options = True
    next_iter_state: Any

    def _get_iterator(self) -> Any:
        iterator = stateful_iterator.serve(self, self.next_iter_state)
        if iterator is None:
            return super()._get_iterator()
        self.next_iter_state = None
        return iterator
