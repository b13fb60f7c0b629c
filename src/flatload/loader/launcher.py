"""Starting and ending worker processes, each of which sees the dataset as it was when the first ones started."""

import contextlib
import dataclasses
import os
import time
from typing import Any

from flatload._errors import warn
from flatload.loader import worker
from flatload.loader.blocks import Borrowed
from flatload.loader.link import GRACE_SECONDS, UNWIND_SECONDS, Link, wind_down
from flatload.loader.settings import Settings
from flatload.loader.template import Replacement, Template
from flatload.loader.worker import Inheritance, Role
from flatload.memory.heap import Freeze
from flatload.memory.parcel import Parcel
from flatload.memory.segment import Segment
from flatload.sharing import automatic
from flatload.sharing.automatic import AutoShare
from flatload.sharing.channel import ClosedError, keep_private


class WorkerHandle:
    process: Any

    def __init__(self) -> None:
        self.link = Link()
        self.channel = self.link.channel
        self.borrowed = Borrowed()
        keep_private(self.borrowed)
        cell = Segment.create("status", 8)
        self._status = cell.map().array().data.cast("q")
        self.far_ends = [*self.link.far_ends, cell]

    @property
    def status(self) -> int:
        """The number of the task that it is working on, or was when it died."""
        return self._status[0]

    def close(self) -> None:
        self.channel.close()
        self.borrowed.close()
        self._status = memoryview(bytes(self._status)).cast("q")  # A copy, so that the segment is freed.


class Launcher:
    def __init__(self, settings: Settings, expected_samples: int | None, *, share: bool) -> None:
        """`expected_samples` is how many the workers will probably read, if there is a way to guess."""
        self._context = settings.context
        self._forked = self._context.get_start_method() == "fork"
        self._template: Template | None = None
        self._handles: list[WorkerHandle] = []
        self._leaving: list[WorkerHandle] = []
        self._freeze: Freeze | None = None
        self._pid = os.getpid()
        self.pack_after: int | None = None
        """The workers began without a pack, and need one if the epoch reads this many samples."""

        work = dataclasses.replace(settings.work)  # The walk's root, whose fields a worker may replace.
        self.sharing: AutoShare | None = None
        if share:
            self.sharing = AutoShare(work, settings.num_workers, forked=self._forked)
        if self.sharing:
            break_even = self.sharing.break_even(work.dataset)
            if self._forked and expected_samples is not None and expected_samples < break_even:
                self.pack_after = break_even * 3 // 2
            else:
                self.sharing.make_pack()

        self._source: Inheritance | list[Parcel] | None
        if self._forked:
            self._source = Inheritance(work, self.sharing)
            self.freeze()
            # It comes first, so that memory which the main process frees from now on is never one worker's alone.
            self._template = Template(self._context, self._source)
        else:
            self._source = automatic.wrap_unshared(work) if self.sharing is None else self.sharing.wrap(work)

    def start(self, role: Role, *, replacement: bool) -> WorkerHandle:
        handle = WorkerHandle()
        try:
            handle.process = (self._fork if replacement and self._template else self._start_child)(role, handle)
        finally:
            for end in handle.far_ends:
                end.close()
        self._handles.append(handle)
        return handle

    def _start_child(self, role: Role, handle: WorkerHandle) -> Any:
        process = self._context.Process(target=worker.run, args=(self._source, role, handle.far_ends), daemon=True)
        process.start()
        return process

    def _fork(self, role: Role, handle: WorkerHandle) -> Any:
        assert self._template is not None
        try:
            return self._template.fork(role, handle.far_ends)
        except ClosedError:
            warn(
                "The process that kept the dataset as the workers first saw it was killed. Replacement workers see "
                "the dataset as it is now, so if you changed it during this epoch, their batches show that."
            )
            self._template.link.cut()
            self._template.process.join()
            # This worker comes first, or the new template would inherit its ends.
            process = self._start_child(role, handle)
            for end in handle.far_ends:
                end.close()
            assert isinstance(self._source, Inheritance)
            self._template = Template(self._context, self._source)
            return process

    def pack_late(self) -> Parcel | None:
        assert self._template is not None and self.sharing is not None
        self.pack_after = None
        with contextlib.suppress(ClosedError):
            parcel = self._template.pack()
            self.sharing.pack = parcel.open()
            self.freeze()
            return parcel
        return None

    def freeze(self) -> None:
        if self._forked and self.sharing and self.sharing.parts():
            self._freeze = Freeze.hold()

    def thaw(self) -> None:
        """Between epochs. A frozen cycle that owns a persistent loader could never be collected, nor its model."""
        self._freeze = None

    def dismiss(self, handle: WorkerHandle) -> None:
        """For a worker that has died or is leaving by itself. Its replacement needn't wait for it."""
        handle.close()
        self._handles.remove(handle)
        for earlier in self._leaving:
            earlier.process.join(GRACE_SECONDS)
            earlier.link.cut()
            earlier.process.join(GRACE_SECONDS)
        self._leaving = [handle]

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        handles, self._handles, self._leaving = self._handles + self._leaving, [], []
        template, self._template = self._template, None
        links = [handle.link for handle in handles] + ([template.link] if template else [])
        deadline = time.monotonic() + GRACE_SECONDS + UNWIND_SECONDS
        try:
            for link in links:
                link.channel.close()
            wind_down([handle.process for handle in handles if not isinstance(handle.process, Replacement)])
            if template:  # It does the same for its own children.
                template.process.join(max(deadline - time.monotonic(), 0))
                template.link.cut()
                template.process.join(GRACE_SECONDS)
        finally:
            for link in links:
                link.cut()
            for handle in handles:
                handle.close()
            self._source = self.sharing = self._freeze = None
