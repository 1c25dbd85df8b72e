"""A task's limits together with the sizes of its batches, which a sliding window has replaced."""

from dataclasses import dataclass

from republisher_job.run.plan import Share, limits_for
from republisher_job.settings import JobSettings

SMALLEST_PULL = 5


@dataclass(frozen=True)
class TaskPlan:
    pulls: tuple[int, ...]  # the size of each batch that is published at once; none if this task sits out
    contacts_per_second: float | None
    lease_seconds: int
    stop_after_seconds: float | None
    finish_seconds: float  # after that, for inputs in hand: one that is cut off is partly sent twice
    share: Share = Share()  # noqa: RUF009 - it is frozen


def plan_for(settings: JobSettings, task_index: int, task_count: int, from_files: bool = False) -> TaskPlan:
    limits = limits_for(settings, task_index, task_count, from_files)
    return TaskPlan(_batch_sizes(settings) if task_index < limits.share.tasks else (), **vars(limits))


def _batch_sizes(settings: JobSettings) -> tuple[int, ...]:
    """Split the outstanding inputs into batches of nearly equal size."""
    outstanding = settings.max_outstanding_messages
    batches = min(settings.subscription_num_goroutines, outstanding // SMALLEST_PULL)
    if settings.max_inputs or not batches:
        return (outstanding,)
    size, larger = divmod(outstanding, batches)
    return (size,) * (batches - larger) + (size + 1,) * larger
