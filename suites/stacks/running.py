"""Running a stack's script under `python` and under `flatload run`, and measuring both from outside.

A shared machine's speed drifts by a quarter within seconds, so two epochs in a row can't show a difference of 5%. Here
both scripts get ready at once. Then their epochs take turns: one has the whole machine for a tenth of a second, while
the other is stopped. Each is charged only its own turns, and both meet the same slow spells.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flatload.memory import usage

SCRIPTS = Path(__file__).parent.resolve() / "scripts"
STACKS = {
    "ultralytics": ["with_ultralytics.py"],
    "timm": ["with_timm.py"],
    "MONAI": ["with_monai.py"],
    "PyG": ["with_pyg.py"],
    "torchvision": ["with_torchvision.py"],
    "Trainer": ["with_trainer.py", "map"],
    "Trainer-streamed": ["with_trainer.py", "stream"],
    "Lightning": ["with_lightning.py"],
    "fastai": ["with_fastai.py"],
    "StatefulDataLoader": ["with_torchdata.py"],
    "Ray": ["with_ray.py"],
}
DATA = os.environ.get("STACKS_DATA") or Path.home() / ".cache" / "flatload-stacks"
# No library may look for updates, send statistics or listen beyond loopback.
OFFLINE = {
    "YOLO_OFFLINE": "True",
    "YOLO_CONFIG_DIR": str(DATA),
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
TURN_SECONDS, READING_SECONDS = 0.1, 0.5
READING_SHARE = 0.5  # A reading of several GiB takes tenths of a second, so those come less often.


def forked_from_their_parents(pids):
    """A loader's workers are the processes that have their parent's command line."""
    commands = {pid: usage.kernel_text(pid, "cmdline") for pid in pids}
    parents = {pid: int([*usage.stat_fields(pid), 0, 0][1]) for pid in pids}
    return [pid for pid in pids if commands[pid] and commands[pid] == commands.get(parents[pid])]


def detached(tree, result):
    """The processes of this run that have left its tree, such as the monitor of `flatload run`."""
    others = {int(name) for name in os.listdir("/proc") if name.isdigit()} - set(tree)
    return [pid for pid in others if str(result) in usage.kernel_text(pid, "environ")]


class Job:
    def __init__(self, stack, folder, *, ours):
        script, *arguments = STACKS[stack]
        command = [sys.executable, *(["-m", "flatload", "run"] if ours else []), SCRIPTS / script, *arguments]
        self._result, self._gate, self._errors = folder / "result.json", folder / "gate", folder / "errors"
        places = {"STACKS_DATA": str(DATA), "STACKS_RESULT": str(self._result), "STACKS_GATE": str(self._gate)}
        with self._errors.open("w") as errors:
            options = {"stdout": subprocess.DEVNULL, "stderr": errors, "start_new_session": True}
            self._process = subprocess.Popen(command, cwd=folder, env=os.environ | OFFLINE | places, **options)
        self._groups, self._turns = {self._process.pid}, []
        self._peak = self._peak_with_workers = self._added = self._shared_alone = self._processor = 0

    def is_running(self):
        before, status = sum(os.times()[2:4]), self._process.poll()
        self._processor += sum(os.times()[2:4]) - before
        assert not status, self._errors.read_text()
        return status is None

    def is_ready(self):
        return self._gate.exists()

    def has_trained(self):
        return self._result.exists()

    def send(self, number):
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def open_gate(self):
        self.send(signal.SIGSTOP)
        self._gate.write_text("open")

    def take_turn(self):
        self.send(signal.SIGCONT)
        started = time.monotonic()
        time.sleep(TURN_SECONDS)
        self.send(signal.SIGSTOP)
        self._turns.append((started, time.monotonic()))

    def read_memory(self):
        now = usage.footprint(self._process.pid)
        if not (workers := forked_from_their_parents(now.anonymous)):
            self._shared_alone = self._shared_alone if self._added else now.shared
        elif now.total > self._peak_with_workers:
            self._peak_with_workers = now.total
            self._added = max(self._added, sum(map(usage.private_bytes, workers)) + now.shared - self._shared_alone)
        others = detached(now.anonymous, self._result)
        self._peak = max(self._peak, now.total + sum(map(usage.private_bytes, others)))
        self._groups = {int(fields[2]) for fields in map(usage.stat_fields, [*now.anonymous, *others]) if fields}

    def figures(self):
        result = json.loads(self._result.read_text())
        start, end = result["ended"] - result["seconds"], result["ended"]
        seconds = sum(max(min(until, end) - max(since, start), 0) for since, until in self._turns)
        measured = {"seconds": seconds, "peak": self._peak, "workers": self._added, "processor": self._processor}
        return {"weights": result["weights"], **measured, "errors": self._errors.read_text()}


def read_memory(jobs):
    """Reads them all at once, and returns how long they should run until the next reading."""
    started = time.monotonic()
    with ThreadPoolExecutor() as pool:
        list(pool.map(Job.read_memory, jobs))
    return max(READING_SECONDS, (time.monotonic() - started) / READING_SHARE)


def watch(jobs, is_done=lambda job: False):
    while jobs := [job for job in jobs if job.is_running() and not is_done(job)]:
        time.sleep(read_memory(jobs))


def run(stack, sides=(False, True)):
    """Runs the script once for each side, which says whether it is flatload's.

    Returns each one's `weights`, the `seconds` of its epoch, its `peak` footprint, what `workers` added, the
    `processor` time of the whole command, and its `errors`.
    """
    with contextlib.ExitStack() as cleaning:
        jobs = []
        for ours in sides:
            jobs.append(Job(stack, Path(cleaning.enter_context(tempfile.TemporaryDirectory())), ours=ours))
            cleaning.callback(lambda job=jobs[-1]: job.send(signal.SIGKILL))
        watch(jobs, Job.is_ready)
        until_reading = read_memory(jobs)
        for job in jobs:
            job.open_gate()
        while training := [job for job in jobs if job.is_running() and not job.has_trained()]:
            for job in training:
                job.take_turn()
            if (until_reading := until_reading - TURN_SECONDS) < TURN_SECONDS / 2:
                until_reading = read_memory(training)
        for job in jobs:
            job.send(signal.SIGCONT)
        watch(jobs)
        return [job.figures() for job in jobs]
