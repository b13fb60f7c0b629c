"""What to do about each cause. Lines to paste are indented by four spaces."""

import math

from flatload.doctor.diagnosis.holders import attribute
from flatload.doctor.record import IteratorRecord, MemoryHolder

_SHARED_KINDS = {"list": "SharedList", "tuple": "SharedList", "dict": "SharedDict", "set": "SharedSet"}
_RECORDS = ("list", "tuple", "dict")

LOOK_INSIDE = "To have the culprit named, start the job under the doctor:\n    flatload doctor SCRIPT"


def _budget(size: float) -> str:
    return f'memory_budget="{math.ceil(size / 2**26) * 64}MiB"'


def written_buffer(holding: MemoryHolder) -> str:
    method = "clone" if holding.kind == "torch.Tensor" else "copy"
    return (
        "Reading an array copies nothing, so the workers write to this one, as `x -= mean` does. Work on a copy:\n"
        f"    row = {attribute(holding)}[index].{method}()"
    )


def copy_on_write(holding: MemoryHolder | None) -> str:
    if holding and holding.scope:
        root = holding.path.replace("[", ".").partition(".")[0]
        if holding.parent is not None:
            line = f"flatload.share({root})"
        elif holding.kind in _SHARED_KINDS:
            line = f"{holding.path} = flatload.{_SHARED_KINDS[holding.kind]}({holding.path})"
        else:
            line = f"{holding.path} = flatload.share(types.SimpleNamespace(value={holding.path})).value"
        return f"Move it into shared memory, once it is built and before the loader starts:\n    {line}"
    return "Move the dataset's objects into shared memory before you make the loader:\n    flatload.share(dataset)"


def worker_growth(holding: MemoryHolder, first: MemoryHolder | None) -> str:
    if holding.kind == "cached function":
        return (
            f"Give all the workers one cache with one limit. Replace the decorator of {holding.path} with:\n"
            '    @flatload.shared_cache(max_bytes="auto")'
        )
    if first and holding.length and first.length == holding.length and holding.kind in _RECORDS:
        return (
            "The items are being written to, and what is written stays in that worker. Work on a copy of each:\n"
            f"    item = copy.deepcopy({attribute(holding)}[index])"
        )
    return (
        f"Stop adding to {attribute(holding)} in the workers. If it is a cache, have one for all of them instead:\n"
        '    dataset = flatload.CachedDataset(dataset, max_bytes="auto")'
    )


def uncollected_cycles() -> str:
    return (
        "Make the reference that points back a weak one, so that each object is freed with its last user:\n"
        "    self.owner = weakref.proxy(owner)\n"
        "If the classes aren't yours, collect at the start of each __getitem__ or step:\n"
        "    gc.collect(1)"
    )


def prefetch(iterator: IteratorRecord) -> str:
    budget = _budget(iterator.batch_bytes * 3 + iterator.workers * 2**25)
    return (
        "Bound the queue in bytes, or lower prefetch_factor and num_workers:\n"
        f"    loader = flatload.DataLoader(dataset, ..., {budget})"
    )


def kept_batches(holding: MemoryHolder) -> str:
    if holding.kind == "itertools.cycle":
        return (
            "itertools.cycle saves all that it yields. Start the loader again instead, which also reshuffles:\n"
            f"    {attribute(holding)} = itertools.chain.from_iterable(itertools.repeat(loader))"
        )
    return (
        "Keep only the numbers that you need from each batch, with .item() or .tolist(), since even a slice keeps "
        f"all of it. {_bound(holding)}"
    )


def _bound(holding: MemoryHolder) -> str:
    if holding.kind in ("list", "collections.deque"):
        return f"Or keep only the latest:\n    {attribute(holding)} = collections.deque(maxlen=8)"
    if holding.kind == "cached function":
        return "Or bound the cache:\n    @functools.lru_cache(maxsize=128)"
    if holding.length is not None:
        return f"Or empty it once its items have been used:\n    {attribute(holding)}.clear()"
    return f"Or start {attribute(holding)} afresh every so many steps."


def main_growth(holding: MemoryHolder) -> str:
    return f"Keep a running total in place of every value, or write the values to disk. {_bound(holding)}"


def autograd_graph(holding: MemoryHolder) -> str:
    if holding.kind == "torch.Tensor":
        return (
            "Add loss.item() or loss.detach() to a sum, not the loss itself, and evaluate under torch.no_grad(). Or "
            f"cut the graph after each step:\n    {attribute(holding)} = {attribute(holding)}.detach()"
        )
    place = ".append(loss.detach())" if holding.kind in ("list", "collections.deque") else "[key] = loss.detach()"
    return f"Detach each tensor as you store it, and evaluate under torch.no_grad():\n    {attribute(holding)}{place}"


def sampler() -> str:
    return (
        "Shuffle without a list. In place of shuffle=True or a DistributedSampler:\n"
        "    loader = DataLoader(dataset, ..., sampler=flatload.ShuffleSampler(dataset))"
    )


def pickled_dataset(holding: MemoryHolder) -> str:
    if holding.scope:
        return (
            "Each worker imports the module again, and so builds this again. Build it in the dataset's __init__ "
            "instead, and let the workers map one copy:\n    loader = flatload.DataLoader(dataset, ...)"
        )
    return "Let the workers map one shared copy:\n    loader = flatload.DataLoader(dataset, ...)"


def rank_copies() -> str:
    return (
        "Build the dataset in one rank of each machine, and share it with the others:\n"
        "    dataset = flatload.once_per_node(build_dataset)"
    )


def worker_pileup() -> str:
    return (
        "Make the loader once and use it again, and keep no unfinished iterator over it. If each round needs a new "
        "loader, let its workers end with the round:\n    persistent_workers=False"
    )


def recycle(size: float) -> str:
    return (
        "Have workers replaced as they grow, with the same batches:\n"
        f"    loader = flatload.DataLoader(dataset, ..., {_budget(size)})"
    )


def kernel_cache() -> str:
    return (
        "oneDNN compiles and keeps a kernel for each input shape. Pad inputs to a few fixed sizes, or set this before "
        "starting the script:\n    export ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 LRU_CACHE_CAPACITY=1"
    )


def fragmentation() -> str:
    return (
        "Small objects that last are pinning freed memory. Have large blocks go straight back to the system, by "
        "setting this before starting the script:\n    export MALLOC_MMAP_THRESHOLD_=65536"
    )


def profile() -> str:
    return (
        "Close each file, decoder or figure that a step opens. To find the call that allocates, use a native "
        "profiler:\n    memray run --native SCRIPT"
    )
