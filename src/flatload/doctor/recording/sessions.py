"""The two ways that the command records: running a script, and attaching to a process."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

from flatload import _startup
from flatload._errors import FlatloadError, starting
from flatload.doctor.probe.hooks import ENTRY
from flatload.doctor.record import RunRecord
from flatload.doctor.recording import kernel
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.doctor.recording.recorder import OnRecord, Recorder

_GRACE_SECONDS = 5.0
_ECHO_SECONDS = 1.0
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ONLY_PASSED_ON = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def _caught_signals(*others: int) -> Iterator[list[tuple[int, float]]]:
    """Collects the signals that would end this process, so that it lives to report."""
    caught: list[tuple[int, float]] = []
    # Leave an ignored signal ignored, as under nohup, so that the script inherits that.
    numbers = [n for n in (*_ENDING, *others) if signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, lambda number, _: caught.append((number, time.monotonic()))) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def record_command(command: Sequence[str], seconds: float | None, on_alarm: OnRecord | None = None) -> RunRecord:
    """Run a command to its end, or for so many seconds."""
    words = command[1:] if command[0] == sys.executable else command
    record = RunRecord(shlex.join(words), command=tuple(words))
    with contextlib.closing(NoteSocket()) as note_socket, _caught_signals(*_ONLY_PASSED_ON) as caught:
        recorder = Recorder(record, note_socket, on_alarm)
        environment = _startup.environment(ENTRY, (note_socket.address, os.getpid()))
        with starting(command[0]):
            script = subprocess.Popen(command, env=environment, close_fds=False)

        def done() -> bool:
            if caught:
                number, moment = caught[0]
                if number in _ENDING:
                    record.ending = "interrupted"
                # The terminal sends Ctrl-C to the script too, and a second one would interrupt its cleanup.
                if number != signal.SIGINT or time.monotonic() > moment + _ECHO_SECONDS:
                    del caught[0]
                    if number not in _FROM_THE_TERMINAL or not _in_foreground():
                        script.send_signal(number)
            return script.poll() is not None or (seconds is not None and recorder.now() >= seconds)

        recorder.follow(script.pid, done)
        if script.poll() is None:
            recorder.take_last_reading()
            note_socket.close()
            record.ending = "stopped"
            _stop(script, recorder)
        elif script.returncode and record.ending == "running" and recorder.ran_out():
            record.ending = "out-of-memory"
        elif record.ending == "running":
            record.ending = "exited"
        record.status = script.returncode
    return record


def _stop(script: "subprocess.Popen[bytes]", recorder: Recorder) -> None:
    """Stop the job, starting with the script, which would otherwise report that its workers had died."""
    script.terminate()
    try:
        script.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        script.kill()
        script.wait()
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in recorder.survivors():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS / 2
        while recorder.survivors() and time.monotonic() < deadline:
            time.sleep(0.02)


def check_pid(pid: int) -> kernel.ProcessIdentity:
    if pid <= 0 or (identity := kernel.identify(pid)) is None:
        raise FlatloadError(f"There is no process {pid}: it may have ended. Find the job's pid with `ps` or `pgrep`.")
    try:
        psutil.Process(pid).open_files()
    except psutil.Error:
        raise FlatloadError(f"Process {pid} can't be read. Run the doctor as the user who owns it.") from None
    return identity


def record_process(
    pid: int, seconds: float | None, on_alarm: OnRecord | None = None, on_reading: OnRecord | None = None
) -> RunRecord:
    """Watch a running job until it ends, the time is up or Ctrl-C is pressed. The job isn't touched."""
    identity = check_pid(pid)
    record = RunRecord(f"process {pid}", probed=False)
    recorder = Recorder(record, None, on_alarm, on_reading)

    def gone() -> bool:
        return not kernel.is_running(pid, identity)

    with _caught_signals() as caught, contextlib.closing(kernel.ExitWatch(pid, identity)) as exit_watch:
        recorder.follow(pid, lambda: bool(caught) or gone() or (seconds is not None and recorder.now() >= seconds))
        if gone():
            record.status = exit_watch.status()
            record.ending = "out-of-memory" if record.status != 0 and recorder.ran_out() else "gone"
        else:
            recorder.take_last_reading()
            record.ending = "left"
    return record
