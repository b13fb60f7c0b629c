"""Fixes for objects that the program keeps."""

import ast
from collections.abc import Sequence

from flatload.doctor.diagnosis.fixes import loading
from flatload.doctor.diagnosis.fixes.program import Addition, Program, SourceFile, last_name, name_of
from flatload.doctor.diagnosis.fixes.text import Patch, called, join, operand, say
from flatload.doctor.diagnosis.holders import attribute
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import IteratorRecord, MemoryHolder
from flatload.memory.heap import LARGEST_REUSED

_RECORDS = ("list", "tuple", "dict")
_SEQUENCES = ("list", "collections.deque")
_KEPT_BYTES = 16 * MIB
_KEPT_FILES = 32


def _converted(file: SourceFile, value: ast.expr, methods: dict[str, str]) -> str:
    """Return the code for one item, with a method called on each of its tensors or arrays."""
    if "" in methods:
        return called(file, value, methods[""])

    def part(key: str, node: ast.expr) -> str:
        return called(file, node, methods[key]) if key in methods else file.code(node)

    if isinstance(value, ast.Tuple | ast.List) and not any(isinstance(node, ast.Starred) for node in value.elts):
        parts = ", ".join(part(f"#{position}", node) for position, node in enumerate(value.elts))
        return f"[{parts}]" if isinstance(value, ast.List) else f"({parts}{',' * (len(value.elts) == 1)})"
    if isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys):
        keys = [repr(ast.literal_eval(key)) for key in value.keys if key]
        return "{" + ", ".join(f"{key}: {part(key, node)}" for key, node in zip(keys, value.values, strict=True)) + "}"
    method = next(iter(methods.values()))
    each = f'part.{method}() if hasattr(part, "shape") else part'
    if next(iter(methods)).startswith("#"):
        return f"[{each} for part in {operand(file, value)}]"
    return f"{{key: {each} for key, part in {called(file, value, 'items')}}}"


def _convert(patch: Patch, addition: Addition, methods: dict[str, str]) -> None:
    file, value = addition.file, addition.value
    if not addition.is_several:
        patch.replace(file, value, _converted(file, value, methods))
    elif isinstance(value, ast.List | ast.ListComp | ast.GeneratorExp | ast.Dict | ast.DictComp):
        for item in _items(value):
            patch.replace(file, item, _converted(file, item, methods))
    elif name_of(next(file.around(value))) != "update":
        each = _converted(file, ast.Name("item"), methods)
        patch.replace(file, value, f"[{each} for item in {operand(file, value)}]")


def _items(node: ast.List | ast.ListComp | ast.GeneratorExp | ast.Dict | ast.DictComp) -> list[ast.expr]:
    if isinstance(node, ast.Dict | ast.DictComp):
        return node.values if isinstance(node, ast.Dict) else [node.value]
    return node.elts if isinstance(node, ast.List) else [node.elt]


def _convert_all(program: Program, holders: Sequence[MemoryHolder], sentence: str, method: str = "") -> str:
    """Return a fix that calls a method on each tensor as it is stored. By default that is the one that copies it."""
    patch, lines = Patch(), []
    for holder in holders:
        methods = {key: method or copy for key, copy in holder.arrays if not method or copy == "clone"}
        methods = methods or {"": method or "clone"}
        additions = program.additions(holder)
        for addition in additions:
            _convert(patch, addition, methods)
        assignments = [] if additions or holder.graph_nodes else program.assignments(holder)
        for one in (assignments := [one for one in assignments if _builds_items(one.value, holder)]):
            _convert(patch, Addition(one.file, one.target, one.value, holder.length is not None), methods)
        if not additions and not assignments:
            lines.append(_storing_line(holder, next(iter(methods.values()))))
    generic = say("Where it is stored, write:", *lines) if lines else ""
    return join(say(sentence), str(patch), generic)


def _builds_items(value: ast.expr, holder: MemoryHolder) -> bool:
    return isinstance(value, ast.ListComp | ast.DictComp) if holder.length is not None else bool(holder.arrays)


def _storing_line(holder: MemoryHolder, method: str) -> str:
    name = attribute(holder)
    if holder.length is None and holder.arrays:
        return f"{name} = {name}.{method}()"
    if holder.length is None:
        return f"value = value.{method}()"
    return f"{name}.append(value.{method}())" if holder.kind in _SEQUENCES else f"{name}[key] = value.{method}()"


def kept_views(view: RecordView, holder: MemoryHolder) -> str:
    method = holder.arrays[0][1] if holder.arrays else "clone"
    sentence = f"Keep a .{method}() of the slice, so that the rest can be freed."
    fix = _convert_all(view.program, [holder], sentence)
    if method != "clone" or holder.total > LARGEST_REUSED * (holder.length or 1):
        return fix
    pinned = "If the memory still climbs, the small copies keep glibc from reusing the rest. Then also set this:"
    return join(fix, say(pinned, "export MALLOC_MMAP_THRESHOLD_=65536"))


def autograd_graph(view: RecordView, holder: MemoryHolder) -> str:
    sentence = "Detach each tensor as you keep it or add it to a sum, and evaluate under torch.no_grad()."
    return _convert_all(view.program, [holder], sentence, "detach")


def kept_tensors(view: RecordView, holders: Sequence[MemoryHolder], *, by_torch: bool) -> str:
    sentence = f"{'Or keep' if by_torch else 'Keep'} a copy of each tensor, which is in ordinary memory."
    copies = [_restart(view.program, h) for h in holders if h.kind == "itertools.cycle"]
    if others := [holder for holder in holders if holder.kind != "itertools.cycle"]:
        copies.insert(0, _convert_all(view.program, others, sentence))
    elif not holders:
        copies = [say(f"{sentence} Call .clone() on each one that you keep from a batch.")]
    elif by_torch:
        copies.insert(0, say("Or stop keeping the batches."))
    return join(loading.use_flatload(view, "whose batches hold no descriptor") if by_torch else "", *copies)


def kept_files(view: RecordView, holders: Sequence[MemoryHolder]) -> str:
    sentence = "Close each file once it has been read, or keep only a few open."
    return join(say(sentence), *(limit_items(view.program, holder, _KEPT_FILES) for holder in holders))


def _restart(program: Program, holder: MemoryHolder) -> str:
    patch = Patch()
    for file, call in program.calls("cycle"):
        outer = next(file.around(call))
        is_bound = isinstance(outer, ast.Assign) and name_of(outer.targets[0]) == last_name(holder)
        if len(call.args) == 1 and (is_bound or "load" in file.code(call).lower() or len(program.calls("cycle")) == 1):
            new = f"itertools.chain.from_iterable(itertools.repeat({file.code(call.args[0])}))"
            patch.replace(file, call, new, needs="itertools")
    sentence = "itertools.cycle saves all that it yields. Start the loader again instead, which also reshuffles"
    line = f"{attribute(holder)} = itertools.chain.from_iterable(itertools.repeat(loader))"
    return patch.or_pattern(sentence, "import itertools", line)


def kept_batches(view: RecordView, holder: MemoryHolder) -> str:
    if holder.kind == "itertools.cycle":
        return _restart(view.program, holder)
    sentence = "Keep only the numbers that you need from each batch, with .item() or .tolist()."
    return join(say(sentence), _bound(view.program, holder))


def main_growth(view: RecordView, holder: MemoryHolder) -> str:
    sentence = "Keep a running total in place of every value, or write the values to disk."
    return join(say(sentence), _bound(view.program, holder))


def _fitting(holder: MemoryHolder) -> int:
    """Return how many of a holder's items take little memory, as a power of two."""
    count = _KEPT_BYTES * (holder.length or 1) // max(holder.total, 1)
    return 1 << max(count.bit_length() - 1, 1)


def _bound(program: Program, holder: MemoryHolder) -> str:
    patch, count = Patch(), _fitting(holder)
    if holder.kind == "cached function":
        for file, decorator in program.cache_decorators(holder):
            patch.replace(file, decorator, f"functools.lru_cache(maxsize={count})", needs="functools")
        generic = say(f"Or bound the cache, by decorating it with functools.lru_cache(maxsize={count}).")
        return join(say("Or bound the cache."), str(patch)) if patch else generic
    if holder.length is None:
        return say(f"Or start {attribute(holder)} afresh every so many steps.")
    return join(
        say("Or, if the program needs only the latest, drop the older ones."), limit_items(program, holder, count)
    )


def limit_items(program: Program, holder: MemoryHolder, count: int) -> str:
    """Return the lines that keep a container to so many items. Where they can, they leave its type as it is."""

    def lines(name: str) -> list[str]:
        if holder.kind == "list":
            return [f"del {name}[:-{count}]"]
        return [f"if len({name}) >= {count}:", f"    {name}.clear()"]

    patch = Patch()
    additions = program.additions(holder)
    # No statement can go into a lambda.
    if not any(isinstance(outer, ast.Lambda) for one in additions for outer in one.file.around(one.value)):
        for one in additions:
            patch.add_before(one.file, one.file.statement(one.value), *lines(one.file.code(one.container)))
    elif holder.kind == "list":
        for made in program.assignments(holder):
            new = f"collections.deque({made.file.code(made.value)}, maxlen={count})"
            patch.replace(made.file, made.value, new, needs="collections")
    if patch or holder.length is None or holder.kind == "cached function":
        return str(patch)
    return say("Before each item is added, run:", *lines(attribute(holder)))


def worker_growth(
    view: RecordView, iterator: IteratorRecord | None, workers: int, holder: MemoryHolder, first: MemoryHolder | None
) -> str:
    recycle = loading.recycle(view, workers, iterator, opening="Or use")
    if holder.kind == "cached function":
        return join(loading.shared_cache(view, holder), recycle)
    if first and holder.length and first.length == holder.length and holder.kind in _RECORDS:
        return join(_written_back(view, iterator, holder), recycle)
    if holder.length is None:
        return join(say(f"Stop adding to {attribute(holder)} in the workers."), recycle)
    return join(
        say("Keep fewer items in each worker. flatload.CachedDataset gives all the workers one bounded cache instead."),
        limit_items(view.program, holder, _fitting(holder)),
        recycle,
    )


def _written_back(view: RecordView, iterator: IteratorRecord | None, holder: MemoryHolder) -> str:
    stores = [
        one for one in view.program.additions(holder) if (f := one.file.function(one.value)) and f.name != "__init__"
    ]
    if stores:
        place = f"{stores[0].file.name}:{stores[0].value.lineno}"
        sentence = f"What {place} stores stays in that worker. Remove that line, and give all the workers one cache"
        return loading.cache_dataset(view, iterator, sentence)
    patch = Patch()
    for file, read in view.program.item_reads(holder):
        patch.replace(file, read, f"copy.deepcopy({file.code(read)})", needs="copy")
    sentence = "The items are being written to, and what is written stays in that worker. Work on a copy of each"
    return patch.or_pattern(sentence, "import copy", f"item = copy.deepcopy({attribute(holder)}[index])")


def uncollected_cycles(view: RecordView, types: Sequence[str]) -> str:
    patch, classes = Patch(), {name.rpartition(".")[2] for name in types}
    for name in sorted(classes):
        for file, value in _back_references(view.program, name, classes):
            patch.replace(file, value, f"weakref.proxy({file.code(value)})", needs="weakref")
    sentence = "Make the reference that points back a weak one, so that each object is freed with its last user"
    return join(
        patch.or_pattern(sentence, "import weakref", "self.owner = weakref.proxy(owner)"),
        say("Or, if the classes aren't yours, call gc.collect(1) at the start of each __getitem__ or step."),
    )


def _back_references(program: Program, name: str, classes: set[str]) -> list[tuple[SourceFile, ast.expr]]:
    """Find where a class stores its owner: `child.parent = self`, or an argument for which its maker gives `self`."""
    given: set[int | str | None] = set()
    for file, call in program.calls(name):
        if file.class_name(call) in classes:
            arguments = [*enumerate(call.args, 1), *((keyword.arg, keyword.value) for keyword in call.keywords)]
            given |= {key for key, value in arguments if isinstance(value, ast.Name) and value.id == "self"}
    found: list[tuple[SourceFile, ast.expr]] = []
    for file, node in program.find(ast.Assign, name):
        if file.class_name(node) == name and (function := file.function(node)):
            parameters = enumerate(argument.arg for argument in function.args.args)
            owners = {arg for position, arg in parameters if function.name == "__init__" and given & {position, arg}}
            targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(targets, values, strict=False):
                if isinstance(target, ast.Attribute) and isinstance(value, ast.Name) and value.id in {"self", *owners}:
                    found.append((file, value))
    return found
