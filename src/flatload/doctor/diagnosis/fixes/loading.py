"""Fixes that change how the dataset is held or loaded."""

import ast
import math
from collections.abc import Sequence

from flatload.doctor.diagnosis.fixes.program import CACHES, Program, SourceFile, name_of
from flatload.doctor.diagnosis.fixes.text import Patch, called, command, join, say, set_option, with_keyword
from flatload.doctor.diagnosis.holders import attribute
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import IteratorRecord, MemoryHolder

_SHARED_KINDS = {"list": "SharedList", "tuple": "SharedList", "dict": "SharedDict", "set": "SharedSet"}
_NEED_SHARE = ("pandas.", "numpy.")  # C code reads their objects, so the loader can't share them by itself.

LOOK_INSIDE = say("To have the culprit named, start the job again with `flatload doctor` in front of its command.")


def use_flatload(view: RecordView, benefit: str, budget: float = 0, *, opening: str = "Use") -> str:
    """Return the ways to switch a job to flatload's loader, perhaps with a budget of about so many bytes."""
    size = f"{math.ceil(budget / (64 * MIB)) * 64}MiB"
    sentence = f"{opening} flatload's loader, {benefit}."
    if budget:
        call = f'flatload.install(memory_budget="{size}")'
        way, code = "add this at the top of the script, in place of any budget that it gives", ["import flatload", call]
    else:
        way, code = "change the import", ["from flatload import DataLoader"]
    words = view.record.command
    if not words or words[:2] == ("-m", "flatload") or words[0].endswith("flatload"):
        return say(f"{sentence} To do so, {way}:", *code)
    run = command(["flatload", "run", *(["--memory-budget", size] if budget else []), *words])
    return join(say(f"{sentence} This needs no change to the script:", run), say(f"Or {way}:", *code))


def _dataset(call: ast.Call) -> ast.expr | None:
    given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "dataset")]
    return given[0] if given and not isinstance(given[0], ast.Starred) else None


def _loader(view: RecordView, iterator: IteratorRecord | None) -> tuple[SourceFile, ast.Call, ast.expr] | None:
    found = view.program.loader_call(iterator)
    dataset = _dataset(found[1]) if found else None
    return (*found, dataset) if found and dataset else None


def _wrap_dataset(view: RecordView, iterator: IteratorRecord | None, function: str) -> Patch:
    """Return the change that passes a loader's dataset through a function. It is empty if that place wasn't found."""
    patch = Patch()
    if found := _loader(view, iterator):
        file, _, dataset = found
        patch.replace(file, dataset, f"{function}({file.code(dataset)})", needs="flatload")
    return patch


def copy_on_write(view: RecordView, iterator: IteratorRecord | None, holders: Sequence[MemoryHolder]) -> str:
    in_dataset = not holders or any(not holder.scope for holder in holders)
    patch = _wrap_dataset(view, iterator, "flatload.share") if in_dataset else Patch()
    lines = ["flatload.share(dataset)"] if in_dataset and not patch else []
    for holder in holders:
        if holder.scope and not _share_global(view.program, holder, patch):
            lines.append(_sharing_line(holder))
    is_enough = not any(holder.kind.startswith(_NEED_SHARE) for holder in holders)
    is_enough &= iterator is None or iterator.engine == "torch"
    imports = ["import flatload", *["import types"] * any("types." in line for line in lines)]
    return join(
        use_flatload(view, "whose workers read the objects without copying them") if is_enough else "",
        say(f"{'Or move' if is_enough else 'Move'} the objects into shared memory, which also frees the originals."),
        str(patch),
        say("Once they are built, and before the loader starts, run:", *imports, *dict.fromkeys(lines))
        if lines
        else "",
    )


def _root(holder: MemoryHolder) -> str:
    return holder.path if holder.parent is None else holder.path.replace("[", ".").partition(".")[0]


def _sharing_line(holder: MemoryHolder, target: str = "") -> str:
    target = target or (attribute(holder) if holder.parent is None else _root(holder))
    if holder.parent is None and holder.kind in _SHARED_KINDS:
        return f"{target} = flatload.{_SHARED_KINDS[holder.kind]}({target})"
    return f"{target} = flatload.share(types.SimpleNamespace(value={target})).value"


def _share_global(program: Program, holder: MemoryHolder, patch: Patch) -> bool:
    """Share a global after the last statement that builds it. Return whether that was found."""
    root = MemoryHolder(_root(holder), holder.scope)
    assignments = program.assignments(root) if root.path.isidentifier() else []
    if not assignments:
        return False
    file, last = assignments[-1].file, assignments[-1].file.statement(assignments[-1].target)
    additions = [one for one in program.additions(root) if one.file is file]
    if any(file.function(one.container) is not file.function(last) for one in additions):
        return False
    for statement in file.block(last)[file.block(last).index(last) :]:
        used = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == root.path)
        if any(file.function(node) is file.function(last) for node in used) and _changes(statement, root.path):
            last = statement
    line = _sharing_line(holder, root.path)
    patch.add_after(file, last, line, needs="flatload")
    patch.need(file, "types" if "types." in line else "")
    return True


def _changes(statement: ast.stmt, name: str) -> bool:
    """Whether a statement may change a variable: it stores an item of it, or calls it just for the effect."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript | ast.Name) and isinstance(node.ctx, ast.Store) and name_of(node) == name:
            return True
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and name_of(call) != "print":
            receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
            if any(not isinstance(part, ast.Call) and name_of(part) == name for part in (*receiver, *call.args)):
                return True
    return False


def written_buffers(view: RecordView, holders: Sequence[MemoryHolder]) -> str:
    patch, lines = Patch(), []
    for holder in holders:
        method = "clone" if holder.kind == "torch.Tensor" else "copy"
        for file, read in (reads := view.program.item_reads(holder)):
            patch.replace(file, read, called(file, read, method))
        lines += [] if reads else [f"row = {attribute(holder)}[index].{method}()"]
    return join(
        say("Reading an array copies nothing, so the workers write to it, as `x -= mean` does. Work on a copy."),
        str(patch),
        say("In the dataset, read it like this:", *lines) if lines else "",
    )


def pickled_dataset(view: RecordView, iterator: IteratorRecord, holders: Sequence[MemoryHolder]) -> str:
    parts = []
    if any(not holder.scope for holder in holders):
        if iterator.engine == "torch" and not any(holder.kind.startswith("pandas.") for holder in holders):
            parts.append(use_flatload(view, "whose workers all map one copy"))
        else:
            patch = _wrap_dataset(view, iterator, "flatload.share")
            sentence = "Move the objects into shared memory, so that the workers map one copy"
            parts.append(patch.or_pattern(sentence, "import flatload", "flatload.share(dataset)"))
    if names := ", ".join(dict.fromkeys(_root(holder) for holder in holders if holder.scope)):
        parts.append(
            say(
                f"Each worker imports the module again, and so builds {names} again. Build that in the dataset's "
                "__init__ instead, where flatload's loader shares it:",
                "from flatload import DataLoader",
            )
        )
    return join(*parts)


def rank_copies(view: RecordView, holders: Sequence[MemoryHolder], iterator: IteratorRecord) -> str:
    patch = Patch()
    built: list[tuple[SourceFile, ast.expr]] = []
    if any(not holder.scope for holder in holders) and (found := _loader(view, iterator)):
        file, call, dataset = found
        if isinstance(dataset, ast.Call):
            built.append((file, dataset))
        for one in view.program.assignments_to(name_of(dataset)) if not built else ():
            if isinstance(dataset, ast.Attribute) or one.file.function(one.target) in (None, file.function(call)):
                built.append((one.file, one.value))
    for holder in holders:
        if holder.scope:
            built += [(a.file, a.value) for a in view.program.assignments(MemoryHolder(_root(holder), holder.scope))]
    for file, value in built:
        if isinstance(value, ast.Call | ast.ListComp | ast.DictComp):
            patch.replace(file, value, f"flatload.once_per_node(lambda: {file.code(value)})", needs="flatload")
    sentence = "Build the data in one rank of each machine, and share it with the others"
    return patch.or_pattern(sentence, "import flatload", "dataset = flatload.once_per_node(build_dataset)")


def prefetch(view: RecordView, iterator: IteratorRecord) -> str:
    budget = iterator.batch_bytes * 3 + iterator.workers * 32 * MIB
    shallower = set_option(view.program, iterator, "prefetch_factor", "1") if iterator.depth > 1 else ""
    return join(
        use_flatload(view, "which bounds the queue in bytes", budget),
        join(say("Or make the queue shorter."), shallower) if shallower else "",
    )


def recycle(view: RecordView, workers: int, iterator: IteratorRecord | None, *, opening: str = "Use") -> str:
    """The budget has room for what a worker had at its first reading, for some growth, and for batches."""
    known = view.workers_of_site(iterator) if iterator else view.record.processes
    firsts = (view.series(key, lambda usage: usage.private)[:1] for key, one in known.items() if one.role == "worker")
    fresh = min((size for first in firsts for _, size in first), default=0)
    budget = max(workers * (fresh + 32 * MIB + 2 * (iterator.batch_bytes if iterator else 0)), view.baseline // 4)
    return use_flatload(
        view, "which replaces workers as they grow, and gives the same batches", budget, opening=opening
    )


def sampler(view: RecordView, iterator: IteratorRecord) -> str:
    patch = Patch()
    if (found := _loader(view, iterator)) and isinstance(found[2], ast.Name | ast.Attribute):
        file, call, dataset = found
        if any(keyword.arg == "shuffle" for keyword in call.keywords):
            new = with_keyword(
                file, call, "sampler", f"flatload.ShuffleSampler({file.code(dataset)})", without="shuffle"
            )
            patch.replace(file, call, new, needs="flatload")
    is_enough = iterator.engine == "torch" and iterator.sampler in ("RandomSampler", "DistributedSampler")
    sentence = f"{'Or shuffle' if is_enough else 'Shuffle'} without a list, in another order."
    generic = say(
        f"{sentence} Give the loader this in place of shuffle=True or its sampler:",
        "import flatload",
        "sampler = flatload.ShuffleSampler(dataset)",
    )
    return join(
        use_flatload(view, "which keeps the same order in 4 bytes a row") if is_enough else "",
        join(say(sentence), str(patch)) if patch else generic,
    )


def worker_pileup(view: RecordView, iterator: IteratorRecord | None) -> str:
    sentence = "Make the loader once and use it again, and keep no unfinished iterator over it."
    found = view.program.loader_call(iterator)
    if found and any(keyword.arg == "persistent_workers" for keyword in found[1].keywords):
        change = set_option(view.program, iterator, "persistent_workers", "False")
        return join(
            say("Let each loader's workers end with its epoch."), change, say(f"Or {sentence[0].lower()}{sentence[1:]}")
        )
    return say(f"{sentence} If each round needs a new loader, give it persistent_workers=False.")


def cache_dataset(view: RecordView, iterator: IteratorRecord | None, sentence: str) -> str:
    patch = _wrap_dataset(view, iterator, "flatload.CachedDataset")
    return patch.or_pattern(sentence, "import flatload", "dataset = flatload.CachedDataset(dataset)")


def shared_cache(view: RecordView, holder: MemoryHolder) -> str:
    patch, new = Patch(), f'flatload.shared_cache(max_bytes="{math.ceil(holder.total / (64 * MIB)) * 32}MiB")'
    for file, decorator in view.program.cache_decorators(holder):
        patch.replace(file, decorator, new, needs="flatload")
    for one in view.program.assignments(holder):
        if isinstance(one.value, ast.Call) and name_of(one.value) in CACHES:
            patch.replace(one.file, one.value.func, new, needs="flatload")
    sentence = 'Give all the workers one cache with one limit. Raise it as far as memory allows, or make it "auto".'
    if patch:
        return join(say(sentence), str(patch))
    return say(
        f"{sentence} Decorate {holder.path} with this in place of its own cache:", "import flatload", f"cache = {new}"
    )
