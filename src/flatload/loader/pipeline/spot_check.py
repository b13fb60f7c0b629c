"""Checking a resume where no worker is restored, as under threads or sample seeding: one batch is made again."""

from flatload._signals import is_interruption
from flatload.distributed import ranks
from flatload.loader.checkpoint import checks
from flatload.loader.checkpoint.state import SavedState, SpotCheck
from flatload.loader.sampling import plain_indices
from flatload.loader.sampling.indices import dealing
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, ReadPlan
from flatload.loader.workers.executor import Executor, timed_out


def of(state: SavedState, settings: LoaderSettings) -> SpotCheck | None:
    """Return a state's check, unless this loader is meant to make that batch differently."""
    is_alike = state.rank == ranks.rank() and (state.loader["num_replicas"] or 1) == dealing(settings.index_sampler)[0]
    # A batch that is larger than this loader's own might not fit in its memory.
    fits = settings.batch_size is None or (state.loader["batch_size"] or 1) <= settings.batch_size
    return state.spot_check if is_alike and fits and not state.finished else None


def run(saved: SpotCheck, executor: Executor, settings: LoaderSettings) -> None:
    index, seed, digest = saved
    executor.submit(task := BatchTask(0, plain_indices.decode(index), seed and ReadPlan(seed, {})))
    while not task.done:
        if not executor.collect(settings.timeout or None):
            raise timed_out(settings.timeout)
    if is_interruption(task.error):
        raise task.error
    (comparison := checks.Comparison()).add(1, tuple(digest), task.batch if task.error is None else task.error)
    checks.conclude(comparison, settings.lasting, checks.RESUMING, iterable=False, was_reread=False)
