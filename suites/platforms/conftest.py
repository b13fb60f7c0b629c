import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def downloads():
    return Path(os.environ["FLATLOAD_PLATFORMS"])


@pytest.fixture(scope="session")
def jobs():
    return str(Path(__file__).with_name("jobs.py"))


@pytest.fixture(scope="session")
def run():
    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def result(run):
    return lambda *command, **options: json.loads(
        next(line for line in run(*command, **options).splitlines() if line.startswith("{"))
    )
