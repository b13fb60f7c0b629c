"""What the doctor costs: each job runs under `python` and under `flatload doctor`, in turn."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MIB, case, main, medians, table

from flatload.memory.usage import footprint

JOB = """
import sys, time, warnings
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Records(Dataset):
    def __init__(self, count):
        self.records = [{"file": f"{i:012}.jpg", "box": [i / 2, i / 3, i / 5, i / 7]} for i in range(count)]
    def __len__(self):
        return len(self.records)
    def __getitem__(self, index):
        return torch.tensor(self.records[index]["box"])

warnings.simplefilter("ignore")
torch.set_num_threads(1)
count, batch_size, workers, layers, keep, epochs = map(int, sys.argv[1:])
loader = DataLoader(Records(count), batch_size, shuffle=True, num_workers=workers)
model = nn.Sequential(nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(layers)))
optimizer, kept = torch.optim.SGD(model.parameters(), lr=0), []
started = time.monotonic()
for _ in range(epochs):
    for batch in loader:
        if layers:
            output = model(batch)
            optimizer.zero_grad()
            output.mean().backward()
            optimizer.step()
        if keep:
            kept.append(output.detach())
print(time.monotonic() - started)
"""
JOBS = {
    "300,000 records copied by 2 workers": (300_000, 512, 2, 2, 0, 1),
    "a 100-layer model whose outputs are kept": (100_000, 256, 0, 100, 1, 1),
    "batches of one, and no model": (20_000, 1, 0, 0, 0, 8),
}


@case
def run_job(examined, arguments, weigh):
    """Reading the footprint slows the job, so time and memory come from different runs."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(JOB)
        command = [sys.executable, *(["-m", "flatload", "doctor"] if examined else []), script, *map(str, arguments)]
        started, peak = time.monotonic(), 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while weigh and process.poll() is None:
                peak = max(peak, footprint(process.pid).total)
                time.sleep(0.1)
            loop = float(process.communicate()[0])
        return {"whole": time.monotonic() - started, "loop": loop, "peak": peak}


@table
def slowdown():
    """Seconds, alone and under the doctor. The whole command includes starting up and the report."""
    for name, arguments in JOBS.items():
        alone, examined = medians(run_job, (False, arguments, False), (True, arguments, False))
        for part, words in (("whole", "whole command"), ("loop", "training loop")):
            ratio = examined[part] / alone[part]
            yield (
                f"{name}: {words}",
                f"{alone[part]:.2f}",
                f"{examined[part]:.2f} ({ratio:.2f}x)",
                "1.10x",
                ratio <= 1.1,
            )


@table
def memory():
    """Peak footprint in MiB, alone and under the doctor, whose own process is counted."""
    for name, arguments in JOBS.items():
        alone, examined = (one["peak"] for one in medians(run_job, (False, arguments, True), (True, arguments, True)))
        added = examined - alone
        yield name, f"{alone / MIB:.0f}", f"{examined / MIB:.0f} ({added / MIB:+.0f})", "+100 MB", added <= 100e6


if __name__ == "__main__":
    main()
