"""Makes every figure of docs/performance.md. It prints the tables as Markdown, with the hardware and the versions.

Other options, such as --repeats 5 or --chart FILE, go to each benchmark.
"""

import argparse
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from flatload.distributed.cores import rank_cores
from flatload.memory.sizes import format_size

SCRIPTS = [
    *("containers", "loader", "tuned", "cache", "peers", "shapes", "budget", "seeding", "ranks", "doctor"),
    *("restores kills resumes cost", "signals", "stacks", "doctor_cases", "soak"),
]
PEERS = "torch", "torchvision", "numpy", "torchdata", "grain", "spdl", "cstl", "pyarrow", "tensordict", "zarr"


def run(title, python, script, options):
    print(f"\n## {title}\n", flush=True)
    started = time.monotonic()
    name, *tables = script.split()
    status = subprocess.run([python, Path(__file__).with_name(f"{name}.py"), *tables, *options]).returncode
    print(f"That took {(time.monotonic() - started) / 60:.0f} minutes.", flush=True)
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--free-threaded", metavar="PYTHON", help="also measure threads under this interpreter")
    known, options = parser.parse_known_args()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = format_size(psutil.virtual_memory().total)
    print(f"{rank_cores()} cores ({processor[1] if processor else platform.machine()}), {memory}")
    print(f"Linux {platform.release()}, Python {platform.python_version()}")
    print(", ".join(f"{package} {version(package)}" for package in ("flatload", *PEERS)))
    jobs = [(script, sys.executable, script) for script in SCRIPTS]
    if known.free_threaded:
        jobs.insert(SCRIPTS.index("tuned") + 1, ("tuned, free-threaded", known.free_threaded, "tuned"))
    failed = [job[0] for job in jobs if not run(*job, options)]
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)
