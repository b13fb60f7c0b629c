"""Fixes for a job that has stalled."""

import ast
import math
from collections.abc import Iterable

from flatload.doctor.diagnosis.fixes.program import Assignment, Program, name_of
from flatload.doctor.diagnosis.fixes.text import Patch, join, say, set_option
from flatload.doctor.record import IteratorRecord
from flatload.doctor.stacks import Stack, StackFrame

_LOCKS = ("Lock", "RLock", "Condition", "Semaphore", "BoundedSemaphore")
_POOLS = ("ThreadPoolExecutor", "ThreadPool", "Pool", "ProcessPoolExecutor")


def _made_by(program: Program, names: Iterable[str], makers: tuple[str, ...]) -> list[Assignment]:
    found = (one for name in dict.fromkeys(names) for one in program.assignments_to(name))
    return [one for one in found if isinstance(one.value, ast.Call) and name_of(one.value) in makers]


def locks_at(program: Program, frame: StackFrame) -> list[Assignment]:
    """Return where the locks that a line uses are made."""
    file = program.file_of(frame)
    nodes = [node for node in file.nodes(ast.expr) if node.lineno == frame.line] if file else []
    return _made_by(program, (name_of(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)), _LOCKS)


def pools_in(program: Program, frame: StackFrame) -> list[Assignment]:
    """Return where the pools that a frame's function uses are made."""
    file = program.file_of(frame)
    nodes = [node for node in file.nodes(ast.expr) if node.lineno == frame.line] if file else []
    function = file.function(nodes[0]) if file and nodes else None
    used = (node for node in ast.walk(function) if isinstance(node, ast.Name | ast.Attribute)) if function else ()
    return _made_by(program, map(name_of, used), _POOLS)


def renew_after_fork(program: Program, iterator: IteratorRecord | None, what: str, made: list[Assignment]) -> str:
    patch = Patch()
    for one in made:
        file, target, new = one.file, one.target, one.file.code(one.value)
        function = file.function(target)
        declared = (node.names for node in ast.walk(function) if isinstance(node, ast.Global)) if function else ()
        if isinstance(target, ast.Attribute):
            renew = f'setattr({file.code(target.value)}, "{target.attr}", {new})'
        elif not file.class_name(target) and (function is None or any(name_of(target) in names for names in declared)):
            renew = f"globals().update({name_of(target)}={new})"
        else:
            continue
        patch.add_after(
            file, file.statement(target), f"os.register_at_fork(after_in_child=lambda: {renew})", needs="os"
        )
    if patch:
        return join(say(f"Give each worker a new {what} as it is forked."), str(patch))
    return join(spawn(program, iterator), say(f"Or make the {what} in each worker, on first use or in worker_init_fn."))


def spawn(program: Program, iterator: IteratorRecord | None) -> str:
    sentence = "Start the workers afresh, so that they inherit no lock or thread. The dataset must then be picklable."
    if change := set_option(program, iterator, "multiprocessing_context", '"spawn"'):
        return join(say(sentence), change)
    return say(
        f"{sentence} At the start of the program, call:",
        "import multiprocessing",
        'multiprocessing.set_start_method("spawn")',
    )


def drain_pipe(program: Program, stack: Stack) -> str:
    """`stack` is that of the process that has the pipe's other end, and doesn't read it."""
    patch = Patch()
    frame = next((frame for frame in stack if frame.origin == "program"), None)
    if frame and (file := program.file_of(frame)):
        calls = [call for call in file.nodes(ast.Call) if call.lineno <= frame.line <= (call.end_lineno or 0)]
        function = file.function(calls[0]) if calls else None
        scope = file.code(function) if function else file.text
        everywhere = [call for call in file.nodes(ast.Call) if name_of(call) == "Popen"]
        for call in [call for call in everywhere if file.function(call) is function] or everywhere:
            text = scope if file.function(call) is function else file.text
            for keyword in call.keywords:
                is_unread = keyword.arg in ("stdout", "stderr") and f".{keyword.arg}" not in text
                if is_unread and name_of(keyword.value) == "PIPE":
                    patch.replace(file, keyword.value, "subprocess.DEVNULL", needs="subprocess")
        # If the output is read later, as after `wait()`, it has to be kept somewhere meanwhile.
        waits = [call for call in calls if name_of(call) == "wait" and isinstance(call.func, ast.Attribute)]
        for call in waits if not patch else ():
            child = file.code(call.func).removesuffix(".wait")
            buffer = f"buffer = io.StringIO if {child}.text_mode else io.BytesIO"
            read = f"{child}.stdout, {child}.stderr = map(buffer, {child}.communicate())"
            patch.add_before(file, file.statement(call), buffer, read, needs="io")
    if patch:
        return join(say("Leave no output unread while waiting for the process that writes it."), str(patch))
    return say(
        "Read the pipe while it is being filled, in a thread if need be. For a subprocess, communicate() and "
        "subprocess.run() do that. Empty a multiprocessing queue before joining a process that writes to it."
    )


def equal_batches(program: Program, stack: Stack, fewest: int) -> str:
    """`stack` is that of a rank that waits, and `fewest` is the length of the shortest rank's epoch."""
    patch = Patch()
    for frame in (frame for frame in stack if frame.origin == "program" and fewest):
        file = program.file_of(frame)
        loops = (
            [loop for loop in file.nodes(ast.For) if loop.lineno <= frame.line <= (loop.end_lineno or 0)]
            if file
            else []
        )
        loops = [loop for loop in loops if name_of(loop.iter) != "range"]
        if file and loops:
            loop = next((loop for loop in loops if "load" in file.code(loop.iter).lower()), loops[0])
            patch.replace(file, loop.iter, f"itertools.islice({file.code(loop.iter)}, {fewest})", needs="itertools")
            break
    others = (
        "give every rank as many batches, with a DistributedSampler or with shards of equal size. With "
        "DistributedDataParallel you can instead put the loop inside `with model.join():`."
    )
    if patch:
        return join(say("End each rank's epoch where the shortest one ends."), str(patch), say(f"Or {others}"))
    return say(f"You can {others}")


def stuck_sample(usual: float) -> str:
    return say(
        "Give that call a timeout, or leave out the sample that it is stuck on. flatload's loader can do both for any "
        "dataset, if you add this at the top of the script:",
        "import flatload",
        f'flatload.install(sample_timeout={max(math.ceil(10 * usual), 2)}, on_error="skip")',
    )
