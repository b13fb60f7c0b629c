"""Fixes as they are printed: each is applied to a small program, which is then run."""

import ast
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from doctor_fixes import alternatives, edited, steps
from doctor_records import MIB, SECONDS, TIMES, climbing, held, job

import flatload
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


def arrays(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [array for part in parts for array in arrays(part)]


def kept_bytes(array):
    return (
        array.untyped_storage().nbytes()
        if isinstance(array, torch.Tensor)
        else (array if array.base is None else array.base).nbytes
    )


@pytest.mark.parametrize(
    ("empty", "line", "where"),
    [
        ("[]", "kept.append(big[0])", [("", "clone")]),
        ("[]", "kept.append(big.numpy()[0] if step else big.numpy()[1])", [("", "copy")]),
        ("[]", "kept += [big[0], big[1]]", [("", "clone")]),
        ("[]", "kept.extend(big[:2])", [("", "clone")]),
        ("[]", "kept.append(('é', big[0]))", [("#1", "clone")]),
        ("[]", "pair = step, big[0]; kept.append(pair)", [("#1", "clone")]),
        ("[]", "kept.extend(big[:2] if step else big[:1])", [("", "clone")]),
        ("[]", "if step: kept.append(big[0])", [("", "clone")]),
        (
            "[]",
            "kept.append(\n            {'step': step,\n             'row': big[0]}\n        )",
            [("'row'", "clone")],
        ),
        ("{}", "kept[step] = big[0]", [("", "clone")]),
        ("{}", "kept.setdefault('rows', []).append(big[0])", [("", "clone")]),
    ],
)
def test_a_kept_view_is_copied_where_it_is_stored(empty, line, where):
    source = f"""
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
    fix = fix_for(source, "kept", backing=lambda size: size, viewed=lambda size: size // 99, arrays=tuple(where))
    fixed = run(edited(source, fix))
    fixed["other"]()
    before, after = arrays(run(source)["main"]()), arrays(fixed["main"]())
    assert [array.tolist() for array in after] == [array.tolist() for array in before]
    assert max(map(kept_bytes, after)) <= 16 < min(map(kept_bytes, before))


def test_a_list_is_bounded_where_a_one_line_clause_adds_to_it():
    source = """
def main():
    kept = []
    for step in range(100):
        if step < 1: pass
        elif step < 2: pass
        else: kept.append(step)
    return kept
"""
    kept = run(edited(source, fix_for(source, "kept")))["main"]()
    assert kept == list(range(100))[-len(kept) :] and len(kept) < 20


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
        return [held("total", 400, scope=MAIN, kind="torch.Tensor", graph_nodes=30 + int(time * 100))]

    (finding,) = diagnose(replace(job(climbing, holdings=holdings), sources={"/job/train.py": source})).findings
    total = run(edited(source, finding.fix))["main"]()
    assert (total.item(), total.grad_fn) == (6, None)


@pytest.mark.parametrize("arguments", ["num_workers=2, prefetch_factor=16", "**deep", "**deep, **{'batch_size': 2}"])
def test_a_loader_s_option_is_set_however_it_was_given(arguments):
    source = "deep = {'num_workers': 2, 'prefetch_factor': 16}" + "\n" * 6
    source += f"loader = torch.utils.data.DataLoader([0], {arguments})\n"
    record = job(shared=lambda _: 640 * MIB, depth=16, batch_bytes=20 * MIB)
    (finding,) = diagnose(replace(record, sources={"/job/train.py": source})).findings
    before, after = (run(text)["loader"] for text in (source, edited(source, alternatives(finding.fix)[-1])))
    assert (after.prefetch_factor, after.num_workers, after.batch_size) == (1, 2, before.batch_size)


def copying_job(source, *holders, command=("train.py",)):
    record = replace(job(), command=command, sources={"/job/train.py": source})
    record.iterators[0].holdings = holders
    for worker in record.with_role("worker"):
        worker.copied = {position: holder.size for position, holder in enumerate(holders)}
        worker.copying = [(time, int(sum(worker.copied.values()) * time / SECONDS)) for time in TIMES]
    return record


def test_a_fix_covers_every_culprit_after_offering_flatload_run():
    source = '''"""A job."""
from __future__ import annotations
A, B = list(range(9)), {}
for i in A:
    B[i] = i
C, D = [1], [2,
             3]
loader = torch.utils.data.DataLoader(Rows := [0])
'''
    sizes = {"A": 400, "B": 200, "C": 90, "D": 50}
    holders = [
        held(n, size * MIB, scope="module __main__", kind="dict" if n == "B" else "list") for n, size in sizes.items()
    ]
    (finding,) = diagnose(copying_job(source, *holders)).findings
    first, _, last = alternatives(finding.fix)
    assert steps(first)[0][1] == "flatload run train.py\n"
    names = run(edited(source, last))
    assert [type(names[name]) for name in "ABCD"] == [
        flatload.SharedList,
        flatload.SharedDict,
        *[flatload.SharedList] * 2,
    ]
    assert len(names["B"]) == 9 and names["__doc__"] == "A job."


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
