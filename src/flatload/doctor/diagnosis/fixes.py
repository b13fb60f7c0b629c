"""What to do about the causes that have several remedies.

A fix is text in which code is indented by four spaces, and each alternative starts on a line that begins with "Or". It
corrects a line of the program only where that takes one method call. Otherwise it gives the place and a pattern.
"""

import math
import re
import shlex
import tomllib
from collections.abc import Iterable, Sequence
from importlib import resources

from flatload._errors import printable
from flatload.doctor.diagnosis.holders import attribute
from flatload.doctor.diagnosis.program import stores
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import Epoch, IteratorRecord, MemoryHolder
from flatload.memory.heap import LARGEST_REUSED

LOOK_INSIDE = "To have the culprit named, start the job again with `flatload doctor` in front of its command."
SMALL_BLOCKS = "export MALLOC_MMAP_THRESHOLD_=65536"

_SHARED_KINDS = {"list": "SharedList", "tuple": "SharedList", "dict": "SharedDict", "set": "SharedSet"}
_COPIES = {"torch.Tensor": "clone", "numpy.ndarray": "copy"}
_KEPT_BYTES = 16 * MIB
_KEPT_OPEN = 8
_SETTINGS = tomllib.loads(resources.files(__package__).joinpath("library_settings.toml").read_text("utf-8"))


def say(sentence: str, *code: str) -> str:
    """Return a sentence and its code. Each stays one line, whatever the names in it."""
    return "\n".join([printable(sentence), *(f"    {printable(line)}" for line in code)])


def join(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def either(first: str, second: str) -> str:
    """Join two fixes as alternatives, leaving out one that is empty."""
    return f"{first}\nOr {second[0].lower()}{second[1:]}" if first and second else first or second


def command(words: Iterable[str]) -> str:
    def quote(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"

    return " ".join(map(quote, words))


def loader_at(iterator: IteratorRecord | Epoch | None) -> str:
    return f"the loader made at {iterator.site}" if iterator else "the loader"


def use_flatload(view: RecordView, benefit: str, **options: str) -> str:
    """Return the ways to switch a job to flatload's loader with these options."""
    sentence = f"Use flatload's loader, {benefit}."
    way, code = "change the import", ["from flatload import DataLoader"]
    if options:
        arguments = ", ".join(f'{name}="{value}"' for name, value in options.items())
        way, code = "add this at the top of the script", ["import flatload", f"flatload.install({arguments})"]
    words = view.record.command
    if not words or words[:2] == ("-m", "flatload") or words[0].endswith("flatload"):
        return say(f"{sentence} To do so, {way}:", *code)
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    run = command(["flatload", "run", *flags, *words])
    return join(say(f"{sentence} This needs no change to the script:", run), say(f"Or {way}:", *code))


def rounded(size: float) -> str:
    return f"{math.ceil(size / (64 * MIB)) * 64}MiB"


def recycle(view: RecordView, workers: int, iterator: IteratorRecord | None) -> str:
    """The budget has room for what a worker had at its first reading, for some growth, and for batches."""
    if not workers:
        return ""
    known = view.workers_of_site(iterator) if iterator else view.record.processes
    firsts = (view.series(key, lambda usage: usage.private)[:1] for key, one in known.items() if one.role == "worker")
    fresh = min((size for first in firsts for _, size in first), default=0)
    budget = max(workers * (fresh + 32 * MIB + 2 * (iterator.batch_bytes if iterator else 0)), view.baseline // 4)
    benefit = "which replaces workers as they grow"
    benefit += ", if it can restore the stream's place" * bool(iterator and iterator.iterable)
    return use_flatload(view, benefit, memory_budget=rounded(budget))


def share(view: RecordView, iterator: IteratorRecord | None, holders: Sequence[MemoryHolder]) -> str:
    lines = []
    for holder in holders:
        name = holder.path if holder.parent is None else re.split(r"[.\[]", holder.path)[0]
        if not holder.scope:
            lines.append("flatload.share(dataset)")
        elif holder.parent is None and holder.kind in _SHARED_KINDS:
            lines.append(f"{name} = flatload.{_SHARED_KINDS[holder.kind]}({name})")
        else:
            lines += ["import types", f"{name} = flatload.share(types.SimpleNamespace(value={name})).value"]
    # C code reads the objects of pandas and numpy, so the loader can't share them by itself.
    is_forked = iterator is None or iterator.start_method == "fork"
    is_enough = not any(holder.kind.startswith(("pandas.", "numpy.") if is_forked else "pandas.") for holder in holders)
    is_enough &= iterator is None or iterator.engine == "torch"
    sentence = f"Move the objects into shared memory, once they are built and before {loader_at(iterator)} starts:"
    fix = say(sentence, "import flatload", *dict.fromkeys(lines or ["flatload.share(dataset)"]))
    return either(use_flatload(view, "whose workers share the objects") * is_enough, fix)


def _where(view: RecordView, holder: MemoryHolder) -> str:
    places = list(dict.fromkeys(store.place for store in stores(view.record, holder)))
    return f"at {' and '.join(places[:3])}" if places else "where the items are added"


def _librarys_own(holder: MemoryHolder) -> str:
    """Return the fix for something that a library keeps, which is never to edit that library."""
    text = f"{holder.library} {holder.scope} {holder.owner} {holder.path} {holder.native}"
    if setting := next((setting for pattern, setting in _SETTINGS.items() if re.search(pattern, text)), None):
        return say(*setting)
    advice = "Look for its setting or method that bounds or clears this, or give it less to keep."
    return say(f"This belongs to {holder.library}. {advice}") if holder.library else ""


def call_on_each(view: RecordView, holder: MemoryHolder, sentence: str, method: str = "") -> str:
    """Return a fix that calls a method on each tensor as it is stored. By default that is the one that copies it."""
    found = list(stores(view.record, holder))
    if holder.library and not found:
        return join(say(sentence), _librarys_own(holder))
    method = method or _COPIES.get(holder.item, "clone")
    if found and holder.item in _COPIES and all(store.end for store in found):
        lines = ((place, f"{line[:end]}.{method}(){line[end:]}") for place, line, end in found)
        return join(say(sentence), *(say(f"Replace {place} with:", line) for place, line in lines))
    arrays = "  # For a NumPy array, .copy()." * (method == "clone")
    return say(f"{sentence} Do this to each one {_where(view, holder)}:", f"value = value.{method}(){arrays}")


def kept_views(view: RecordView, holder: MemoryHolder) -> str:
    fix = call_on_each(view, holder, "Keep a copy of the slice, so that the rest can be freed.")
    if holder.item == "numpy.ndarray" or holder.total > LARGEST_REUSED * (holder.length or 1):
        return fix
    pinned = "If the memory still climbs, the small copies keep glibc from reusing the rest. Then also set this:"
    return join(fix, say(pinned, SMALL_BLOCKS))


def keep_less(view: RecordView, holder: MemoryHolder, advice: str) -> str:
    """Return the fix for a holder that keeps too much. `advice` is a sentence on what to keep instead."""
    name = attribute(holder)
    count = 1 << max((_KEPT_BYTES * (holder.length or 1) // max(holder.total, 1)).bit_length() - 1, 1)
    if holder.kind == "itertools.cycle":
        return say(
            "itertools.cycle saves all that it yields. Start the loader again instead, which also reshuffles:",
            f"{name} = itertools.chain.from_iterable(itertools.repeat(loader))",
        )
    if not any(stores(view.record, holder)) and (fix := _librarys_own(holder)):
        return fix
    if holder.kind == "cached function":
        return say(f"Bound the cache, by decorating {holder.path} with:", f"@functools.lru_cache(maxsize={count})")
    if holder.length is None:
        return join(say(advice), say(f"Or start {name} afresh every so many steps."))
    lines = [f"if len({name}) >= {count}:", f"    {name}.clear()"]
    lines = [f"del {name}[:-{count}]"] if holder.kind == "list" else lines
    return join(say(advice), say(f"Or, if only the latest are needed, drop the others {_where(view, holder)}:", *lines))


def close_some(view: RecordView, holder: MemoryHolder) -> str:
    """Return the fix for a holder of ever more open files, decoders or figures."""
    if fix := _librarys_own(holder):
        return fix
    name, sentence = attribute(holder), "Close each one after use, since dropping it may free nothing."
    if not holder.length or holder.kind == "cached function":
        return say(sentence)
    oldest = f"next(iter({name}))" if holder.kind.lower().endswith("dict") else "0"
    lines = f"if len({name}) >= {_KEPT_OPEN}:", f"    {name}.pop({oldest}).close()"
    return either(sentence, say(f"Keep a few open, and close the oldest {_where(view, holder)}:", *lines))


def worker_growth(view: RecordView, holder: MemoryHolder, first: MemoryHolder | None) -> str:
    if holder.kind == "cached function" and not holder.library:
        return say(
            f"Give all the workers one cache with one limit, by decorating {holder.path} with this instead:",
            f'@flatload.shared_cache(max_bytes="{rounded(holder.total / 2)}")',
        )
    is_written = first and holder.length and first.length == holder.length and holder.kind in _SHARED_KINDS
    if is_written and not any(stores(view.record, holder)):
        return say(
            "The items are being written to, and what is written stays in that worker. Work on a copy of each:",
            f"item = copy.deepcopy({attribute(holder)}[index])",
        )
    advice = "Keep less in each worker. flatload.CachedDataset gives a map-style dataset's workers one bounded cache."
    if is_written:
        return say(f"{advice} It would replace the line {_where(view, holder)}.")
    return keep_less(view, holder, advice)


def profile(view: RecordView) -> str:
    sentence = "Close each file, decoder or figure that a step opens. To find the call that allocates, run it under"
    if not "".join(view.record.command[:1]).endswith(("-m", ".py")):  # memray runs only a script or a module.
        return say(f"{sentence} a native profiler, such as memray.")
    run = command(["memray", "run", "--native", "--follow-fork", *view.record.command])
    return say(f"{sentence} a native profiler:", "pip install memray", run)
