"""Python stacks as plain data, and whose code each frame runs."""

import os
import re
from dataclasses import dataclass
from typing import Literal

Origin = Literal["program", "library", "python", "loader", "doctor"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ORIGINS: dict[Origin, re.Pattern[str]] = {
    "doctor": re.compile(r"/flatload/(doctor|_startup)/"),
    "loader": re.compile(r"/flatload/(loader|ipc)/|/torch/utils/data/(dataloader|_utils/(fetch|worker))\.py$"),
    "library": re.compile(rf"/(site|dist)-packages/|^{re.escape(_PACKAGE)}/\w+/(?!demo_job)"),
    "python": re.compile(r"/lib(64)?/python3\.\d+t?/|^<frozen "),
}
_COMPREHENSION = re.compile(r"\.?<(listcomp|dictcomp|setcomp|genexpr)>")


@dataclass(frozen=True)
class StackFrame:
    function: str
    file: str
    line: int

    @property
    def origin(self) -> Origin:
        return next((origin for origin, pattern in _ORIGINS.items() if pattern.search(self.file)), "program")

    @property
    def name(self) -> str:
        """The function's name. A comprehension counts as the function that it is in."""
        return _COMPREHENSION.sub("", self.function.replace(".<locals>", "")) or self.function

    def __str__(self) -> str:
        function = self.name if self.name.startswith("<") else f"{self.name}()"
        return f"{function} at {os.path.basename(self.file)}:{self.line}"


Stack = tuple[StackFrame, ...]
"""Innermost frame first."""


def is_in_loader(stack: Stack) -> bool:
    return any(frame.origin == "loader" for frame in stack)


def is_asking(stack: Stack) -> bool:
    """Whether a trainer is waiting for a batch, and not for its workers to end."""
    functions = [frame.function for frame in stack if frame.origin == "loader"]
    return bool(functions) and not any(function.endswith(("_shutdown_workers", ".close")) for function in functions)


def inside_loader(stack: Stack) -> Stack:
    """Return the frames that the loader called. A forked worker's stack also has its parent's, further out."""
    end = next((position for position, frame in enumerate(stack) if frame.origin == "loader"), len(stack))
    return stack[:end]


def is_fetching(stack: Stack) -> bool:
    """Whether the loader is reading samples or collating them, and not waiting for a request or for a worker."""
    inner = inside_loader(stack)
    if len(inner) == len(stack):
        return False
    return "/fetch" in stack[len(inner)].file or any(frame.origin in ("program", "library") for frame in inner)


def responsible(stack: Stack) -> StackFrame | None:
    """Return the innermost frame of the program's own code, or failing that of a library's, or else the innermost."""
    for origin in ("program", "library"):
        if frame := next((frame for frame in stack if frame.origin == origin), None):
            return frame
    return stack[0] if stack else None
