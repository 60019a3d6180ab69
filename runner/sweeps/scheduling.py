"""Which job a free worker takes, and how the jobs that run together share the cores."""

from dataclasses import replace

from runner.config.machine import usable_cores
from runner.config.schema import Hardware
from runner.sweeps.launching import Job

# Scoring and saving keep a trial's cores busy for about as long as this many steps.
_STEPS_TO_CLOSE = 2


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


def share_of_cores(hardware: Hardware, sharing: int) -> int:
    return max(1, usable_cores() // (sharing * hardware.devices))


def taking_freed_cores(job: Job, together: list[Job]) -> Job:
    """By steps and never by the clock, as a result's last bits may depend on the threads."""
    hardware = job.recipe.hardware
    ends = [len(each.steps) + _STEPS_TO_CLOSE for each in together if each.steps]
    if not job.steps or len(ends) < len(together) or hardware.threads or hardware.device != "cpu":
        return job
    threads = {
        job.steps[end]: share_of_cores(hardware, sum(other > end for other in ends))
        for end in ends
        if end < len(job.steps)
    }
    return replace(job, request=replace(job.request, threads_after=threads))
