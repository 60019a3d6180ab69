"""Which job a free worker takes, and how the jobs that run together share the cores.

A job has as many threads as its recipe run alone, and takes turns on the cores with the others.
Many of torch's kernels round by the number of threads, so fewer would give other weights.
"""

from runner.config.machine import threads_per_rank, usable_cores
from runner.config.schema import Hardware
from runner.sweeps.launchers import Job

# With more threads than this on a core, switching between them is a large part of a short step.
_FEW_THREADS = 4


class Queue:
    """Jobs that differ only in their rate share a plan and first steps, if one worker has them."""

    def __init__(self, jobs: list[Job]) -> None:
        recipes = (job.recipe.replace(name="").replace("train", learning_rate=0) for job in jobs)
        kinds = enumerate(map(repr, recipes))
        self.waiting = dict(sorted(kinds, key=lambda each: -len(jobs[each[0]].steps or ())))
        """Each job's kind, by its number. The longest come first, so that all end sooner."""
        self._last: dict[int, str] = {}

    def take(self, slot: int) -> int:
        """The first job of the slot's last kind, or else of a kind that no other slot is at."""
        own, taken, kinds = self._last.get(slot), set(self._last.values()), self.waiting
        number = min(kinds, key=lambda each: (kinds[each] != own, kinds[each] in taken))
        self._last[slot] = kinds.pop(number)
        return number


def _threads_per_core(hardware: Hardware, slots: int) -> float:
    return slots * hardware.devices * threads_per_rank(hardware, hardware.devices) / usable_cores()


def are_crowded(jobs: list[Job], slots: int) -> bool:
    kinds = {job.recipe.hardware for job in jobs}
    return slots > 1 and any(_threads_per_core(each, slots) > 1 for each in kinds)


def advice_on_threads(hardware: Hardware, slots: int) -> str:
    if hardware.device != "cpu" or _threads_per_core(hardware, slots) <= _FEW_THREADS:
        return ""
    threads = threads_per_rank(hardware, hardware.devices)
    return (
        f" Each has {threads} threads, to get the same weights as its recipe run alone. "
        "A lower hardware.threads can make the sweep faster."
    )
