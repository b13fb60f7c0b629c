"""The process that gathers a machine's notes and writes the summary. It must import neither torch nor numpy."""

import atexit
import contextlib
import json
import os
import select
import signal
import sys
import time
import zlib
from typing import Any

from flatload._signals import ordinary, suppress
from flatload.doctor.probe.client import RecorderClient
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.integrations.summary.peak import PeakFootprint
from flatload.memory.usage import stat_fields

_LEADER = "FLATLOAD_LEADER"
_SERVE = f"import json, sys; sys.path, *facts = json.loads(sys.argv[1]); from {__name__} import serve; serve(*facts)"
_EXIT_SECONDS = 5.0
_SECONDS_BETWEEN_LOOKS = 0.25
# A variable that gives the number of tasks, and those that together identify one launch of them.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"),
    "OMPI_COMM_WORLD_LOCAL_SIZE": ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    "LOCAL_WORLD_SIZE": ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
}


def watch_command(inherited: str | None) -> str:
    """Have a monitor watch this process, which is about to become the command. Return the monitor's address."""
    address = inherited or f"flatload-run-{os.getuid()}-{_launch() or os.urandom(12).hex()}"
    if os.environ.get(_LEADER) == _name(address):
        del os.environ[_LEADER]
    if not _start(address, has_command=True):
        RecorderClient(address).send("command")
    return address


def _launch() -> str | None:
    """Identify the launch that this process is one task of, so that `srun flatload run` has one monitor a machine."""
    for size, names in _LAUNCHERS.items():
        values = [os.environ.get(name, "") for name in names]
        # What is typed into an interactive step is no task of it.
        if os.environ.get(size, "1") != "1" and any(values) and "SLURM_PTY_PORT" not in os.environ:
            return f"{zlib.crc32(ascii(values).encode()):x}"
    return None


def _name(address: str) -> str:
    return f"{address} {os.uname().nodename} {os.getpid()}"


def join(address: str) -> None:
    """At a Python's start-up: become a leader, unless this process descends from one."""
    leader, this = os.environ.get(_LEADER, ""), _name(address)
    if leader == this or leader.split()[:-1] != this.split()[:-1]:  # A leader may have replaced itself, with exec.
        os.environ[_LEADER] = this
        if not _start(address, has_command=False):  # There is no monitor yet on a machine that `srun` has sent us to.
            RecorderClient(address).send("leader")
        atexit.register(_wait_for_summary, address, os.getpid())


def _wait_for_summary(address: str, leader: int) -> None:
    if os.getpid() == leader:
        with suppress(OSError), contextlib.closing(NoteSocket()) as answers:
            (client := RecorderClient(address)).send("exit", answer_to=answers.address)
            list(answers.notes(_EXIT_SECONDS * client.open))


def _start(address: str, *, has_command: bool) -> bool:
    """Start a monitor of this process. Return False if the machine has one already, or none can be started."""
    first = _Process(os.getpid())
    try:
        with contextlib.closing(NoteSocket(address)) as notes:
            # It forks twice, because the command mustn't find a child that it didn't start.
            if middle := os.fork():
                with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
                    os.waitpid(middle, 0)
                return True
            try:
                _detach(notes.fileno())
                if not os.fork():
                    # A new interpreter takes a quarter less memory. Without `site`, it runs no start-up code.
                    os.set_inheritable(notes.fileno(), True)
                    paths = [*filter(None, sys.path), os.path.dirname(sys.modules["flatload"].__path__[0])]
                    facts = address, notes.fileno(), first.pid, first.started, has_command
                    os.execv(sys.executable, [sys.executable, "-SPc", _SERVE, json.dumps([paths, *facts])])
            finally:
                os._exit(0)
    except ordinary(OSError):
        return False


def serve(address: str, fd: int, pid: int, started: list[str], has_command: bool) -> None:
    # Standard error may have been closed.
    with suppress(OSError), contextlib.closing(NoteSocket(address, inherited=fd)) as notes:
        _Monitor(notes, _Process(pid, started), has_command=has_command).run()


def _detach(kept: int) -> None:
    """Get out of reach of the signals that end the job, and hold none of its pipes or locks but standard error."""
    os.setsid()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler sends these to every process of the job.
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {2, kept}:
        os.closerange(fd, fd + 1)


class _Process:
    def __init__(self, pid: int, started: list[str] | None = None) -> None:
        self.pid, self.started = pid, started or stat_fields(pid)[19:20]

    def is_running(self) -> bool:
        fields = stat_fields(self.pid)
        return bool(fields) and fields[19:20] == self.started and fields[0] != "Z"


class _Monitor:
    """It lasts as long as any command does. On a machine without one, the leaders take that part."""

    def __init__(self, notes: NoteSocket, first: _Process, *, has_command: bool) -> None:
        self._notes = notes
        self._leaders = {} if has_command else {first.pid: first}
        self._commands = {first.pid: first} if has_command else self._leaders
        self._loaders: dict[tuple[int, int], Any] = {}
        """The latest note on each kind of loader, by its process and number."""
        self._peak = PeakFootprint()
        self._owes_summary = has_command
        self._had_python = self._was_abrupt = False
        self._wakers: list[Any] = [notes]
        with suppress(AttributeError, OSError):  # Without a pidfd, the command's end is seen at the next look.
            self._wakers.append(os.pidfd_open(first.pid))

    def run(self) -> None:
        look_due = 0.0
        while self._commands:
            ready = select.select(self._wakers, [], [], max(look_due - time.monotonic(), 0))[0]
            has_exited = any(waker is not self._notes for waker in ready)
            if has_exited:
                del self._wakers[1:]
            if has_exited or time.monotonic() >= look_due:
                look_due = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                self._look()
            else:
                self._receive()

    def _look(self) -> None:
        ended = [pid for pid, process in (self._commands | self._leaders).items() if not process.is_running()]
        self._receive()  # Whatever those sent has arrived by now.
        for pid in ended:
            self._was_abrupt |= pid in self._leaders
            self._forget(pid)
        self._peak.look([*self._commands, *self._leaders])

    def _receive(self) -> None:
        for pid, data in self._notes.notes(0):
            with suppress(ValueError, KeyError, TypeError):
                self._enter(pid, json.loads(data))

    def _enter(self, pid: int, note: dict[str, Any]) -> None:
        match note["subject"]:
            case "command":
                self._commands[pid] = _Process(pid)
                self._leaders.pop(pid, None)  # It was one if it is a `flatload run` inside another.
            case "leader":
                self._was_abrupt &= bool(self._leaders)  # Otherwise it was an earlier job's.
                self._leaders[pid], self._had_python = _Process(pid), True
            case "loader":
                self._loaders[pid, note["number"]] = note
                self._peak.note(note["least_peak"])
            case "exit":
                self._peak.look([*self._commands, *self._leaders], is_last=len(self._leaders) == 1)
                self._forget(pid)
                RecorderClient(note["answer_to"]).send("done")

    def _forget(self, pid: int) -> None:
        """Write a summary if the job has ended. A shell script may run several jobs in turn, and each gets its own."""
        self._leaders.pop(pid, None)
        self._commands.pop(pid, None)
        if self._leaders and self._commands:
            return
        if self._loaders or (self._owes_summary and not self._commands):
            from flatload.integrations.summary import text  # Its libraries would take memory throughout the run.

            if self._loaders or self._had_python:
                summary = text.summary(self._loaders.values(), self._peak.bytes, was_abrupt=self._was_abrupt)
            else:
                summary = text.NO_PYTHON
            os.write(2, f"{summary}\n".encode(sys.stderr.encoding, "backslashreplace"))
            self._loaders, self._peak, self._owes_summary, self._was_abrupt = {}, PeakFootprint(), False, False
