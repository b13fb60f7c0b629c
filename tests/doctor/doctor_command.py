"""Running the real command."""

import json
import subprocess
import sys
from pathlib import Path

DOCTOR = [sys.executable, "-m", "flatload", "doctor"]
SCENARIOS = Path(__file__).parent / "scripts" / "scenarios.py"


def doctor(folder, *arguments, **options):
    """The finished process, and its JSON report if it wrote one."""
    file = folder / "report.json"
    command = [*DOCTOR, "--json", str(file), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    return result, json.loads(file.read_text()) if file.exists() else None


def script(folder, text, name="job.py"):
    (folder / name).write_text(text)
    return folder / name
