"""Running the real command."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from support.processes import eventually

DOCTOR = [sys.executable, "-m", "flatload", "doctor"]
SCRIPTS = Path(__file__).parent / "scripts"
TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def doctor(folder, *arguments, **options):
    """The finished process, and its JSON report if it wrote one."""
    file = folder / "report.json"
    file.unlink(missing_ok=True)
    command = [*DOCTOR, "--json", str(file), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    return result, json.loads(file.read_text()) if file.exists() else None


def script(folder, text, name="job.py"):
    (folder / name).write_text(text)
    return folder / name


def copy_of(folder, name, *arguments):
    """A copy of one of the scripts, and the arguments with which `python` runs it."""
    shutil.copy(SCRIPTS / "common.py", folder)
    job = Path(shutil.copy(SCRIPTS / f"{name}.py", folder))
    return job, [*(TORCHRUN if "rank" in name + "".join(arguments) else ()), str(job), *arguments]


def examine(folder, words, variables=None):
    """The report, and the peak footprint during training, which leaves out the building of the dataset."""
    launched = time.monotonic()
    result, report = doctor(folder, *words, env=os.environ | (variables or {}))
    print(result.stderr)
    assert not [warning for warning in report["warnings"] if "failed" in warning]
    # The timeline starts a little after the launch, so a reading from this second on is surely of training.
    began = max(map(float, re.findall(r"training began at (\S+)", result.stdout))) - launched
    readings = zip(report["timeline"]["seconds"], *report["timeline"]["parts"].values(), strict=True)
    return report, max((sum(sizes) for second, *sizes in readings if second >= began), default=None)


def examine_stall(folder, words):
    """The report that comes while a job hangs, and the last one, after the job has been stopped."""
    file = folder / "report.json"
    with subprocess.Popen([*DOCTOR, "--json", file, *map(str, words)]) as process:
        try:
            assert eventually(lambda: file.exists() or process.poll() is not None, 120)
            early = json.loads(file.read_text())
            assert process.poll() is None
        finally:
            job = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            process.wait()
            for survivor in psutil.wait_procs(job, 0)[1]:
                survivor.kill()
    return early, json.loads(file.read_text())


def assert_top(report, cause, *culprits):
    assert report["findings"], report["summary"]
    top = report["findings"][0]
    assert top["cause"] == cause and all(culprit in top["culprit"] for culprit in culprits), report["findings"]
    assert report["verdict"] in ("growing", "wasteful")
    return top
