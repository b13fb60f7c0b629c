"""Fixes as they are printed. A corrected line is put into a small program, which is then run."""

import ast
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from doctor_fixes import alternatives, edited, steps
from doctor_records import MIB, SECONDS, TIMES, climbing, held, job

from flatload.doctor.diagnosis import diagnose

MAIN = "main() in train.py"


def fix_for(source, path, **fields):
    """The fix for a holder in the training process that grows."""

    def holdings(time):
        size = climbing(time)
        sized = {name: value(size) for name, value in fields.items() if callable(value)}
        return [held(path, size, **{"scope": MAIN, "length": int(time * 10) + 1} | fields | sized)]

    (finding,) = diagnose(replace(job(climbing, holdings=holdings), sources={"/job/train.py": source})).findings
    return finding.fix


def run(source):
    names = {"torch": torch, "np": np}
    exec(compile(source, "train.py", "exec"), names)
    return names


VIEWS = """
def main():
    kept = {empty}
    for step in range(3):
        big = torch.ones(99, 4)
        {line}
    return kept

def other():
    kept = []
    kept.append(1)
"""


def view_fix(source, item):
    return fix_for(source, "kept", backing=lambda size: size, viewed=lambda size: size // 99, item=item)


@pytest.mark.parametrize(
    ("empty", "line", "item"),
    [
        ("[]", "kept.append(big[0])", "torch.Tensor"),
        ("[]", "if 'é': kept.append(big.numpy()[0])  # One row.", "numpy.ndarray"),
        ("{}", "kept[step] = big[0]", "torch.Tensor"),
    ],
)
def test_a_kept_view_is_copied_where_it_is_stored(empty, line, item):
    source = VIEWS.format(empty=empty, line=line)
    fixed = run(edited(source, view_fix(source, item)))
    fixed["other"]()
    for names, size in ((run(source), 99 * 16), (fixed, 16)):
        kept = names["main"]()[2]
        base = kept.untyped_storage().nbytes() if torch.is_tensor(kept) else (kept if kept.base is None else kept.base)
        assert kept.tolist() == [1] * 4 and getattr(base, "nbytes", base) == size


@pytest.mark.parametrize(
    ("line", "item"),
    [
        ("kept.append((step, big[0]))", "tuple"),
        ("kept.extend([big[0]])", "torch.Tensor"),
        ("kept += list(big[:1])", "torch.Tensor"),
        ("kept.append(big[0] if step else big[1])", "torch.Tensor"),
    ],
)
def test_any_other_line_is_placed_and_not_rewritten(line, item):
    fix = view_fix(VIEWS.format(empty="[]", line=line), item)
    assert "at train.py:6:" in fix and "Replace" not in fix


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"library": "transformers", "owner": "EvalLoopContainer"}, "preprocess_logits_for_metrics"),
        ({"library": "other", "owner": "Store"}, "This belongs to other"),
    ],
)
def test_a_library_is_given_its_setting_and_never_edited(fields, advice):
    fix = fix_for("", "preds.tensors", **fields)
    assert advice in fix and "tensors" not in fix


@pytest.mark.parametrize("line", ["total += loss", "total = total + loss"])
def test_a_sum_is_detached(line):
    source = f"""
def main():
    total = 0
    for _ in range(3):
        loss = torch.ones(1, requires_grad=True) * 2
        {line}
    return total
"""

    def holdings(time):
        return [
            held("total", 400, scope=MAIN, kind="torch.Tensor", item="torch.Tensor", graph_nodes=30 + int(time * 100))
        ]

    (finding,) = diagnose(replace(job(climbing, holdings=holdings), sources={"/job/train.py": source})).findings
    total = run(edited(source, finding.fix))["main"]()
    assert (total.item(), total.grad_fn) == (6, None)


def copying_job(source, *holders, command=("train.py",)):
    record = replace(job(), command=command, sources={"/job/train.py": source})
    record.iterators[0].holdings = holders
    for worker in record.with_role("worker"):
        worker.copied = {position: holder.size for position, holder in enumerate(holders)}
        worker.copying = [(time, int(sum(worker.copied.values()) * time / SECONDS)) for time in TIMES]
    return record


def test_a_fix_covers_every_culprit_after_offering_flatload_run():
    holders = [
        held(name, 400 * MIB, scope="module __main__", kind=kind) for name, kind in (("A", "list"), ("B", "dict"))
    ]
    (finding,) = diagnose(copying_job("", *holders)).findings
    first, _, last = alternatives(finding.fix)
    assert steps(first)[0][1] == "flatload run train.py\n"
    names = run("A, B = [1], {2: 3}\n" + steps(last)[0][1])
    assert [type(names[name]).__name__ for name in "AB"] == ["SharedList", "SharedDict"]


@pytest.mark.parametrize(("free", "has_end"), [(6000, True), (100, False)])
def test_copying_has_a_time_left_only_if_it_can_fill_the_memory(free, has_end):
    record = replace(copying_job("", held("dataset.rows", 400 * MIB)), available=free * MIB)
    for worker in record.with_role("worker"):
        worker.copied = {0: 200 * MIB}
    report = diagnose(record)
    assert report.verdict == "growing" and (report.seconds_to_limit is None) is has_end


def test_a_command_gives_the_shell_its_arguments_exactly():
    words = ("my train.py", "$(echo no)", "two\nlines", "it's")
    (finding,) = diagnose(copying_job("", held("dataset.rows", 400 * MIB), command=words)).findings
    line = steps(finding.fix)[0][1]
    assert line.count("\n") == 1
    shell = subprocess.run(
        ["bash", "-c", 'flatload() { printf "%s\\0" "$@"; }; ' + line], capture_output=True, text=True
    )
    assert shell.stdout.split("\0")[:-1] == ["run", *words]


@pytest.mark.parametrize("fields", [{"path": "log.a\n    b", "owner": "Log"}, {"path": "a\n    b"}])
def test_a_newline_in_a_name_breaks_no_line(fields):
    odd, plain = fix_for("", **fields), fix_for("", **fields | {"path": fields["path"].replace("\n    ", "")})
    assert odd.count("\n") == plain.count("\n")
    ((_, code),) = steps(odd)
    assert "a\n    b" in [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
