"""Unchanged framework scripts, under `python` and under `flatload run`."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch
from support.processes import DEFAULT_START_METHOD, output_of, python, torchrun

SCRIPT = Path(__file__).parent / "scripts" / "frameworks.py"


def needs(framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    if framework == "fastai" and not hasattr(torch.jit, "script"):
        pytest.skip("fastai can't be imported with this torch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "ranks"), [("lightning", 1), ("accelerate", 2), ("transformers", 1), ("fastai", 1)]
)
def test_same_losses_from_our_engine(tmp_path, framework, ranks):
    needs(framework)
    runs, env = [], {} if framework == "fastai" else DEFAULT_START_METHOD  # Its DataBlock is given lambdas.
    for prefix in ([], ["-m", "flatload", "run", "--verbose"]):
        launcher = torchrun(ranks) if ranks > 1 else []
        output, errors = output_of(python(*prefix, *launcher, SCRIPT, framework, cwd=tmp_path, env=env))
        runs.append((json.loads(re.search(r"^losses (.*)", output, re.MULTILINE)[1]), errors))
    (theirs, their_errors), (ours, our_errors) = runs
    assert ours == theirs and len(set(ours)) >= 6
    assert "[read by torch]" in their_errors and "[read by flatload]" not in their_errors
    assert "[read by flatload]" in our_errors
    assert len(set(re.findall(r"flatload\[(\d+)\]: Serving a \w+ with num_workers=2", our_errors))) == ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "ranks", "cases"),
    [
        ("lightning", 1, "persistent reloaded no-workers stream"),
        ("accelerate", 1, "persistent no-workers stream-no-workers"),
        ("accelerate", 2, "map stream"),
        ("transformers", 1, "persistent no-workers stream"),
    ],
)
def test_a_resumed_run_ends_with_an_unbroken_runs_weights(tmp_path, framework, ranks, cases):
    needs(framework)
    command = [*(torchrun(ranks) if ranks > 1 else []), SCRIPT.with_name("resuming.py"), framework, *cases.split()]
    output, errors = output_of(python("-m", "flatload", "run", *command, cwd=tmp_path, env=DEFAULT_START_METHOD))
    weights = json.loads(re.search(r"^weights (.*)", output, re.MULTILINE)[1])
    assert [(len(runs), len(set(runs))) for runs in weights.values()] == [(4, 1)] * len(cases.split())
    assert "The checkpoint" not in errors and "The loader's place" not in errors


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["fastai"])
def test_the_doctor_sees_a_frameworks_loader(tmp_path, framework):
    needs(framework)
    output_of(python("-m", "flatload", "doctor", "--json", "report.json", SCRIPT, framework, cwd=tmp_path))
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["waiting_share"] is not None and not report["warnings"]
