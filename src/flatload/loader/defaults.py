"""The options that `install()` was given. They are set before torch is imported, which this module must not do."""

from typing import Any

installed: dict[str, Any] = {}
