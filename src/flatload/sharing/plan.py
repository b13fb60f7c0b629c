"""How a large container is shared."""

import enum
from dataclasses import dataclass


class Means(enum.Enum):
    COPY_ON_READ = "copied on read"
    PACKED = "packed"
    NONE = "not shared"


@dataclass(frozen=True)
class Choice:
    means: Means
    reason: str = ""
    """Why it isn't shared, or why only in part."""
