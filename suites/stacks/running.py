"""Running a stack's script under `python` or under `flatload run`, and measuring it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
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


def forked_from_their_parents(pids):
    """A loader's workers are the processes that have their parent's command line."""
    commands = {pid: usage.kernel_text(pid, "cmdline") for pid in pids}
    parents = {pid: int([*usage.stat_fields(pid), 0, 0][1]) for pid in pids}
    return [pid for pid in pids if commands[pid] and commands[pid] == commands.get(parents[pid])]


def detached(tree, result):
    """The processes of this run that have left its tree, such as the monitor of `flatload run`."""
    others = {int(name) for name in os.listdir("/proc") if name.isdigit()} - set(tree)
    return [pid for pid in others if str(result) in usage.kernel_text(pid, "environ")]


def run(stack, *, ours):
    """Returns the script's `weights` and `seconds`, its `peak` footprint, what `workers` added, and `errors`.

    `processor` is the processor time of the whole command.
    """
    script, *arguments = STACKS[stack]
    command = [sys.executable, *(["-m", "flatload", "run"] if ours else []), SCRIPTS / script, *arguments]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        result, peak, added = Path(folder, "result.json"), 0, 0
        env = {**os.environ, **OFFLINE, "STACKS_DATA": str(DATA), "STACKS_RESULT": str(result)}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=errors)
        shared_alone, used = 0, sum(os.times()[2:4])
        while process.poll() is None:
            now = usage.footprint(process.pid)
            if workers := forked_from_their_parents(now.anonymous):
                added = max(added, sum(map(usage.private_bytes, workers)) + now.shared - shared_alone)
            elif not added:
                shared_alone = now.shared
            peak = max(peak, now.total + sum(map(usage.private_bytes, detached(now.anonymous, result))))
            time.sleep(0.5)
        errors.seek(0)
        text = errors.read()
        assert process.returncode == 0, text
        measured = {"peak": peak, "workers": added, "processor": sum(os.times()[2:4]) - used}
        return {**json.loads(result.read_text()), **measured, "errors": text}
