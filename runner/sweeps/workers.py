"""The processes that run a sweep's jobs on this machine. They stay warm from one to the next."""

import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from runner.config.machine import gpus, memory_bytes, usable_cores
from runner.config.schema import Hardware, Recipe
from runner.config.scores import targets_of
from runner.errors import REPORTED, Interrupted, RunFailed
from runner.runs.folder import Run
from runner.sweeps.launchers import Job, Report
from runner.sweeps.scheduling import Queue, are_crowded
from runner.system import processes, signals
from runner.system.imports import import_quietly

T = TypeVar("T")


def default_workers(recipes: list[Recipe], bytes_per_trial: int) -> int:
    """Trials side by side fill the gaps in which one of them has work for only one core."""
    hardware = max((recipe.hardware for recipe in recipes), key=lambda each: each.devices)
    if hardware.device == "cpu":
        cores = usable_cores() // ((hardware.threads or 1) * hardware.devices)
        return max(1, min(cores, int(0.7 * memory_bytes("cpu") / max(bytes_per_trial, 1))))
    return max(1, len(gpus()) // hardware.devices)


def needs_own_process(recipe: Recipe) -> bool:
    """Whether the job runs code that may leave something behind, which would reach the next."""
    hardware, train = recipe.hardware, recipe.train
    own_metrics = targets_of(recipe.scorers)
    own_code = train.callbacks or own_metrics or recipe.model.trust_remote_code
    return bool(own_code or train.args or hardware.backend == "unsloth" or hardware.devices > 1)


def _work(job: Callable[[], T], recipe: Recipe, crowded: str) -> T:
    if needs_own_process(recipe):
        return job()
    import_quietly("runner.system.preload")
    from runner.model.loaded_base import LoadedBase

    with LoadedBase.lent_to(recipe):
        return job()


@dataclass
class Workers:
    """A job that fails or crashes ends its worker, and the next job gets a new one."""

    limit: int = 1
    _idle: dict[int, tuple[processes.Child, Hardware, dict[str, str]]] = field(default_factory=dict)
    """By slot, each with what it was started for."""

    def _cards(self, hardware: Hardware, slot: int) -> dict[str, str]:
        if self.limit == 1 or hardware.device != "cuda":
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else [str(each) for each in range(len(gpus()))]
        own = range(slot * hardware.devices, (slot + 1) * hardware.devices)
        return {"CUDA_VISIBLE_DEVICES": ",".join(cards[each % len(cards)] for each in own)}

    def _start(
        self, job: Callable[[], Any], recipe: Recipe, slot: int, crowded: str = ""
    ) -> processes.Child:
        hardware, cards = recipe.hardware, self._cards(recipe.hardware, slot)
        work = partial(_work, job, recipe, crowded)
        if needs_own_process(recipe):
            self.close()  # It may need the memory or the cards that idle workers hold.
        if slot in self._idle:
            worker, *started_for = self._idle.pop(slot)
            if started_for == [hardware, cards] and worker.takes(work):
                return worker
            worker.join()
        return processes.Child(work, hardware.device == "cpu", cards)

    def _finish(self, worker: processes.Child, recipe: Recipe, slot: int) -> Any:
        """Waits for the outcome of its job, and keeps the worker if it can take another."""
        outcome = worker.outcome()
        if isinstance(outcome, REPORTED) or needs_own_process(recipe):
            worker.join()
        else:
            self._idle[slot] = worker, recipe.hardware, self._cards(recipe.hardware, slot)
        return outcome

    def ask(self, job: Callable[[], T], recipe: Recipe) -> T:
        """For what precedes the trials. The first of them finds its imports and its plan there."""
        outcome = self._finish(self._start(job, recipe, slot=0), recipe, slot=0)
        if isinstance(outcome, REPORTED):
            raise outcome
        return outcome

    def launch(self, jobs: list[Job], report: Report) -> None:
        slots, queue = min(self.limit, len(jobs)), Queue(jobs)
        running: dict[processes.Child, tuple[int, int]] = {}
        with signals.deferring(running) as request, tempfile.NamedTemporaryFile() as flag:
            crowded = flag.name if are_crowded(jobs, slots) else ""
            while running or (queue.waiting and not request.number):
                free = set(range(slots)) - {slot for _, slot in running.values()}
                if free and queue.waiting and not request.number:
                    number = queue.take(slot := min(free))
                    worker = self._start(jobs[number], jobs[number].recipe, slot, crowded)
                    running[worker] = number, slot
                    if request.number:  # It came too early to be passed on to this one.
                        worker.signal(signal.SIGTERM)
                    continue
                if len(running) == 1:  # The last job has the cores to itself.
                    flag.close()
                for worker in processes.ended(running, timeout=1):
                    number, slot = running.pop(worker)
                    outcome = self._finish(worker, jobs[number].recipe, slot)
                    if isinstance(outcome, Interrupted):
                        outcome = RunFailed("Its process was stopped by a signal.")
                    if isinstance(outcome, Run) or not request.number:
                        report(number, outcome)
        if request.number:
            raise Interrupted(f"The sweep is saved. {signals.HOW_TO_CONTINUE}", request.number)

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1][0].join()
