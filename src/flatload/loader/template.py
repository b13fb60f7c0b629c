"""The template: an idle process, forked with the workers, that keeps the dataset as they first saw it.

The main process may change the dataset at any time, so replacements are forked from here, and a late pack is made here.
"""

import contextlib
import gc
import multiprocessing
from collections.abc import Sequence
from typing import Any

from flatload.loader import worker
from flatload.loader.link import GRACE_SECONDS, Link, connect, wind_down
from flatload.loader.worker import Inheritance, Role
from flatload.memory.parcel import Parcel
from flatload.memory.segment import Descriptor
from flatload.sharing.channel import ClosedError

_FORK, _EXIT_CODE, _PACK = range(3)


class Template:
    """The main process's handle. Its methods raise ClosedError if the template has been killed."""

    def __init__(self, context: Any, inheritance: Inheritance) -> None:
        self.link = Link()
        self.process = context.Process(target=_serve, args=(context, inheritance, self.link.far_ends), daemon=True)
        try:
            self.process.start()
        finally:
            self.link.handed_over()

    def _ask(self, *message: Any, enclosed: Sequence[Descriptor] = ()) -> Any:
        self.link.channel.send(message, enclosed)
        return self.link.channel.receive()

    def fork(self, role: Role, ends: Sequence[Descriptor]) -> "Replacement":
        pid, _ = self._ask(_FORK, role, enclosed=ends)
        if isinstance(pid, OSError):
            raise pid
        return Replacement(self, pid)

    def exit_code(self, pid: int, seconds: float) -> int | None:
        return self._ask(_EXIT_CODE, (pid, seconds))[0]  # type: ignore[no-any-return]

    def pack(self) -> Parcel:
        return Parcel(self._ask(_PACK, None)[1])


class Replacement:
    """A child of the template, with as much of `multiprocessing.Process` as its users need."""

    def __init__(self, template: Template, pid: int) -> None:
        self.pid = pid
        self.exitcode: int | None = None
        self._template = template

    def join(self, timeout: float = GRACE_SECONDS) -> None:
        if self.exitcode is None:
            with contextlib.suppress(ClosedError, OSError):
                self.exitcode = self._template.exit_code(self.pid, timeout)

    def is_alive(self) -> bool:
        self.join(0)
        return self.exitcode is None and not self._template.link.channel.closed


def _serve(context: Any, inheritance: Inheritance, ends: Sequence[Descriptor]) -> None:
    gc.freeze()
    channel = connect(ends)
    multiprocessing.current_process().daemon = False  # Or it could have no children.
    children: dict[int, Any] = {}
    with contextlib.suppress(ClosedError):
        while True:
            (kind, argument), enclosed = channel.receive()
            if kind == _FORK:
                channel.send(_fork(context, (inheritance, argument, enclosed), children))
            elif kind == _EXIT_CODE:
                pid, seconds = argument
                children[pid].join(seconds)
                code = children[pid].exitcode
                if code is not None:
                    children.pop(pid).close()
                channel.send(code)
            else:
                assert inheritance.sharing is not None
                channel.send(None, Parcel.wrap(inheritance.sharing.make_pack(isolated=True)).handles)
            del enclosed
    wind_down(list(children.values()))


def _fork(context: Any, args: tuple[Any, Role, Sequence[Descriptor]], children: dict[int, Any]) -> int | OSError:
    child = context.Process(target=worker.run, args=args, daemon=True)
    try:
        child.start()
    except OSError as error:
        return error
    finally:
        for end in args[2]:
            end.close()
    children[child.pid] = child
    return int(child.pid)
