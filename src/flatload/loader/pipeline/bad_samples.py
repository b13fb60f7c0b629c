"""Keeping count of the samples that `on_error` has skipped or replaced, as their batches are delivered."""

from flatload._errors import FlatloadError, printable
from flatload.loader.fetch.samples import show_index
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Statistics
from flatload.loader.tasks import BatchTask

_MOST_LISTED = 100_000


def account(task: BatchTask, failed: set[str], settings: LoaderSettings) -> None:
    """Add a task's failures to the epoch's, which are `failed`. Beyond `max_errors` the task gets an error."""
    options, lasting, listed = settings.options, settings.lasting, settings.lasting.of(Statistics).errors
    for topic, message in (task.warnings or {}).items():
        lasting.warn_once(topic, message)
    for failure in task.failures:
        failed.add(index := show_index(failure.index))
        if len(listed) < _MOST_LISTED:
            listed[index] = failure
        cause = "\n".join(map(printable, failure.message.splitlines()))
        if len(failed) > options.max_errors:
            task.batch = None
            task.error = FlatloadError(
                f"{len(failed)} samples have failed in this epoch, and max_errors is {options.max_errors}. Mend the "
                f"dataset, or raise max_errors; stats().errors lists them. The last was at index {index}: {cause}"
            )
        else:
            lasting.warn_once(
                "bad sample",
                f"The sample at index {index} was {'skipped' if options.on_error == 'skip' else 'replaced'}. Others "
                f"give no warning, but stats().errors lists them, and more than {options.max_errors} in an epoch raise "
                f"an error. The cause was: {cause}",
            )
