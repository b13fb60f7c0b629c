"""Reading other processes' Python stacks with py-spy, which neither stops them nor runs code in them."""

import json
import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from collections import Counter

from flatload.doctor.stacks import Stack, StackFrame
from flatload.memory.usage import anonymous_bytes

SAMPLES_PER_SECOND = 25
_MOST_SECONDS = 5
_MOST_FRAMES = 80


class StackError(Exception):
    """A process's stacks couldn't be read. The message says why."""


def _command(action: str, pid: int, *options: str) -> list[str]:
    # The environment may not be activated, and so not be on PATH.
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise StackError("py-spy isn't installed. Run `pip install py-spy`")
    return [program, action, "--pid", str(pid), "--nonblocking", "--full-filenames", *options]


def _error(output: str) -> StackError:
    if "permission denied" in output.lower():
        return StackError("py-spy may not read the job's memory. Run the doctor with sudo, or start the job under it")
    return StackError("py-spy said: " + output.strip().partition("\n")[0][:200])


def dump(pid: int) -> dict[int, tuple[str, Stack]]:
    """Return the name and stack of each of a process's Python threads, by the kernel's id for the thread."""
    try:
        done = subprocess.run(
            _command("dump", pid, "--json"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
            start_new_session=True,
        )
        if done.returncode:
            raise _error(done.stderr.decode(errors="replace"))
        threads = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise StackError(f"py-spy failed: {error}") from None
    stacks = {}
    # The oldest thread comes last, and is the main one.
    for position, thread in enumerate(reversed(threads)):
        frames = [StackFrame(frame["name"], frame["filename"], frame["line"]) for frame in thread["frames"]]
        key = thread["os_thread_id"] or (-position if position else pid)
        stacks[key] = thread["thread_name"] or f"thread {key}", tuple(frames[:_MOST_FRAMES])
    return stacks


class StackSampler:
    """Samples one process in the background, for so many seconds or until it ends."""

    def __init__(self, pid: int, seconds: int, *, only_running: bool) -> None:
        self._pid = pid
        options = ["--rate", str(SAMPLES_PER_SECOND), "--duration", str(seconds), "--format", "speedscope"]
        command = _command("record", pid, *options, *(() if only_running else ("--idle",)))
        try:
            self._output = tempfile.TemporaryFile()  # noqa: SIM115 - It is closed by `finish`.
            self._process = subprocess.Popen(
                [*command, "--output", f"/proc/self/fd/{self._output.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[self._output.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise StackError(f"py-spy failed: {error}") from None

    @property
    def is_done(self) -> bool:
        return self._process.poll() is not None

    def finish(self) -> list[Counter[Stack]]:
        """Stop sampling, and return how often each stack was seen in each thread."""
        self._process.send_signal(signal.SIGINT)  # It then writes what it has.
        try:
            _, errors = self._process.communicate(timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            _, errors = self._process.communicate()
        with self._output:
            self._output.seek(0)
            try:
                profile = json.load(self._output)
            except ValueError:
                if errors and anonymous_bytes(self._pid):  # It is no fault if a worker has just ended.
                    raise _error(errors.decode(errors="replace")) from None
                return []
        frames = [StackFrame(frame["name"], frame["file"], frame["line"]) for frame in profile["shared"]["frames"]]
        return [
            Counter(tuple(frames[number] for number in reversed(sample)) for sample in thread["samples"])
            for thread in profile["profiles"]
        ]
