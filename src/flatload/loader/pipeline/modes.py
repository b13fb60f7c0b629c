"""The one place where a loader's settings choose its plan and its executor."""

from flatload.loader.pipeline.plan import Plan
from flatload.loader.pipeline.seeded import SeededOrder
from flatload.loader.pipeline.torch_order import TorchOrder
from flatload.loader.settings import LoaderSettings
from flatload.loader.workers.executor import Executor
from flatload.loader.workers.local import InlineExecutor, SeededInlineExecutor, ThreadExecutor
from flatload.loader.workers.pool import PoolExecutor
from flatload.loader.workers.processes import ProcessExecutor


def choose(settings: LoaderSettings, *, reseeds: bool) -> tuple[Plan, Executor]:
    if settings.options.seeded:
        return SeededOrder(settings), (PoolExecutor if settings.num_workers else SeededInlineExecutor)(settings)
    with_workers = ThreadExecutor if settings.options.threaded else ProcessExecutor
    kind = with_workers if settings.num_workers else InlineExecutor
    return TorchOrder(settings, logs_indices=kind is ProcessExecutor, reseeds=reseeds), kind(settings)
