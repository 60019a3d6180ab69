"""Runs a sweep's jobs in worker processes on this machine, which stay alive between jobs."""

import os
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from runner.config.machine import (
    CONCURRENT_JOBS,
    gpus,
    memory_bytes,
    stated_threads,
    target_gpus,
    usable_cores,
)
from runner.config.schema import Hardware, Recipe
from runner.config.scores import targets_of
from runner.errors import REPORTED_ERRORS, Interrupted, RunFailed
from runner.runs.folder import Run
from runner.sweeps.launchers import Job, Report
from runner.system import processes, signals
from runner.system.imports import environment_variable, import_quietly

T = TypeVar("T")
_USABLE_SHARE_OF_MEMORY = 0.7


def default_workers(recipes: list[Recipe], bytes_per_trial: int) -> int:
    """Returns how many trials to run at a time: as many as the GPUs, or the cores and memory, hold.

    On a CPU, many trials on one core each are faster than one on all cores, as parts of every step
    can use only one core.
    """
    hardware = max((recipe.hardware for recipe in recipes), key=lambda option: option.devices)
    if hardware.device != "cpu":
        return max(1, len(target_gpus()) // hardware.devices)
    cores_per_trial = (stated_threads(hardware, hardware.devices) or 1) * hardware.devices
    by_cores = usable_cores() // cores_per_trial
    by_memory = int(_USABLE_SHARE_OF_MEMORY * memory_bytes("cpu") / max(bytes_per_trial, 1))
    return max(1, min(by_cores, by_memory))


def needs_own_process(recipe: Recipe) -> bool:
    """Returns whether the recipe runs code that could change its process for the next trial."""
    hardware, train = recipe.hardware, recipe.train
    user_code = train.callbacks or targets_of(recipe.scorers) or recipe.model.trust_remote_code
    return bool(user_code or train.args or hardware.backend == "unsloth" or hardware.devices > 1)


def _work(job: Callable[[], T], recipe: Recipe, concurrent_jobs: int) -> T:
    """Runs a job in a worker process, on its share of the cores, reusing any loaded base model."""
    with environment_variable(CONCURRENT_JOBS, str(concurrent_jobs)):
        if needs_own_process(recipe):
            return job()
        import_quietly("runner.system.preload")
        from runner.model.loaded_base import LoadedBase

        with LoadedBase.lent_to(recipe):
            return job()


def _longest_first(jobs: list[Job]) -> list[int]:
    """Returns the jobs' indices with the most remaining steps first, so that all end sooner."""
    return sorted(range(len(jobs)), key=lambda number: -len(jobs[number].steps or ()))


class _IdleWorker(NamedTuple):
    """A worker that waits for a job, with the hardware and the environment it was started for."""

    process: processes.Child
    hardware: Hardware
    environment: dict[str, str]


@dataclass
class Workers:
    """A pool of worker processes. A job that fails or crashes ends its worker, and no other."""

    limit: int = 1
    """The most jobs that run at a time."""
    _idle: dict[int, _IdleWorker] = field(default_factory=dict)
    """The idle workers by slot. A slot is a number below `limit` that picks a worker's GPUs."""

    def _gpu_environment(self, hardware: Hardware, slot: int) -> dict[str, str]:
        """Returns the environment variables that restrict worker number `slot` to its own GPUs."""
        if self.limit == 1 or hardware.device != "cuda":
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else [str(index) for index in range(len(gpus()))]
        indices = range(slot * hardware.devices, (slot + 1) * hardware.devices)
        return {"CUDA_VISIBLE_DEVICES": ",".join(cards[index % len(cards)] for index in indices)}

    def _start(
        self, job: Callable[[], Any], recipe: Recipe, slot: int, concurrent_jobs: int
    ) -> processes.Child:
        """Gives the job to idle worker number `slot`, or else to a new worker process."""
        hardware = recipe.hardware
        environment = self._gpu_environment(hardware, slot)
        work = partial(_work, job, recipe, concurrent_jobs)
        if needs_own_process(recipe):
            self.close()  # The job may need the memory or the GPUs that idle workers hold.
        if idle := self._idle.pop(slot, None):
            is_suitable = idle.hardware == hardware and idle.environment == environment
            if is_suitable and idle.process.takes(work):
                return idle.process
            idle.process.join()
        return processes.Child(work, hardware.device == "cpu", environment)

    def _finish(self, worker: processes.Child, recipe: Recipe, slot: int) -> Any:
        """Waits for a worker's result or error, and keeps the worker if it can take another job."""
        outcome = worker.outcome()
        if isinstance(outcome, REPORTED_ERRORS) or needs_own_process(recipe):
            worker.join()
        else:
            environment = self._gpu_environment(recipe.hardware, slot)
            self._idle[slot] = _IdleWorker(worker, recipe.hardware, environment)
        return outcome

    def ask(self, job: Callable[[], T], recipe: Recipe) -> T:
        """Runs a function in the first worker and returns its result, for work before the trials.

        The first trial then reuses the libraries that this worker has imported, and the preparation
        for training that it has done.
        """
        worker = self._start(job, recipe, slot=0, concurrent_jobs=1)
        outcome = self._finish(worker, recipe, slot=0)
        if isinstance(outcome, REPORTED_ERRORS):
            raise outcome
        return outcome

    def launch(self, jobs: list[Job], report: Report) -> None:
        """Runs the jobs, at most `limit` at a time, and reports each outcome as it comes.

        The jobs that run together split the cores evenly, so a single job gets all of them. The
        split is fixed for the whole call, so that no job's floating-point rounding depends on
        timing.
        """
        slots = min(self.limit, len(jobs))
        waiting = deque(_longest_first(jobs))
        running: dict[processes.Child, tuple[int, int]] = {}
        with signals.deferring(running) as stop:
            while running or (waiting and not stop.number):
                free_slots = set(range(slots)) - {slot for _, slot in running.values()}
                if free_slots and waiting and not stop.number:
                    number = waiting.popleft()
                    slot = min(free_slots)
                    worker = self._start(jobs[number], jobs[number].recipe, slot, slots)
                    running[worker] = number, slot
                    if stop.number:  # The signal came too early to be passed on to this worker.
                        worker.signal(signal.SIGTERM)
                    continue
                for worker in processes.ended(running, timeout=1):
                    number, slot = running.pop(worker)
                    outcome = self._finish(worker, jobs[number].recipe, slot)
                    if isinstance(outcome, Interrupted):
                        outcome = RunFailed("Its process was stopped by a signal.")
                    if isinstance(outcome, Run) or not stop.number:
                        report(number, outcome)
        if stop.number:
            raise Interrupted(f"The sweep is saved. {signals.HOW_TO_CONTINUE}", stop.number)

    def close(self) -> None:
        """Ends all idle workers."""
        while self._idle:
            _, idle = self._idle.popitem()
            idle.process.join()
