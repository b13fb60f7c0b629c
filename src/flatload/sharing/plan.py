"""How a large container is shared."""

import enum
from dataclasses import dataclass

READ_ONLY_ADVICE = (
    "Copy a record before changing it, keep none, and look records up in a dict instead of searching them. "
    "Or keep this data in a few large arrays."
)


class Means(enum.Enum):
    COPY_ON_READ = "copied on read"
    PACKED = "packed"
    NONE = "not shared"


@dataclass(frozen=True)
class Choice:
    means: Means
    reason: str = ""
    """Why it isn't shared, or why only in part."""
