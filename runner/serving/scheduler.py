"""Runs the model for all of a server's jobs, which share one batch whatever their settings."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor

from runner.errors import UserError, described
from runner.generation.continuous_decoder import ContinuousDecoder
from runner.generation.sampling import SequenceState
from runner.serving.api_errors import ApiError
from runner.serving.jobs import Job
from runner.system.console import log

_SHUTTING_DOWN = ApiError("The server is shutting down.", 503)


class Scheduler:
    """Takes jobs from any thread, and generates them in the thread that calls `run`."""

    def __init__(self, decoder: ContinuousDecoder) -> None:
        self.on_progress: Callable[[list[Job]], None] = lambda jobs: None
        """Is called after each step, with the jobs that have finished or that are streamed."""
        self._decoder = decoder
        self._arrivals = queue.SimpleQueue[Job | None]()
        self._jobs: dict[SequenceState, Job] = {}
        self._is_stopping = False
        self._accepting = threading.Lock()

    def submit(self, jobs: list[Job]) -> None:
        with self._accepting:
            if self._is_stopping:
                raise _SHUTTING_DOWN
            for job in jobs:
                self._arrivals.put(job)

    def stop(self) -> None:
        """Makes `run` return after its current step."""
        with self._accepting:
            self._is_stopping = True
            self._arrivals.put(None)

    def close(self) -> None:
        """Fails the jobs that are left once `run` has returned, or was interrupted."""
        self.stop()
        self._take_arrivals()

    def run(self) -> None:
        """Generates until `stop` is called. An error of the model fails only the running jobs."""
        while not self._is_stopping:
            self._admit(self._arrivals.get())
            try:
                self._take_arrivals()
                self._decoder.drain(self._sample, self._take_arrivals)
            except Exception as error:
                self._fail_batch(error)

    def _fail_batch(self, error: Exception) -> None:
        """Fails the running jobs or, if the error came before any ran, the waiting ones."""
        log.warning(f"A batch failed: {described(error)}")
        failed = [sequence for sequence in self._decoder.running if sequence in self._jobs]
        if not failed:
            failed = list(self._decoder.waiting)
            self._decoder.waiting.clear()
        self._fail(failed, ApiError(described(error), 500))
        self._decoder.forget()
        self._arrivals.put(None)  # This has `run` go on with the jobs that are waiting.

    def _admit(self, job: Job | None) -> None:
        if job:
            self._jobs[job.sequence] = job
            self._decoder.waiting.append(job.sequence)

    def _take_arrivals(self) -> None:
        """Queues the new jobs, and ends those that need no model or that no client waits for."""
        while not self._arrivals.empty():
            self._admit(self._arrivals.get())
        if self._is_stopping:
            self._fail(list(self._jobs), _SHUTTING_DOWN)
        self._finish([job for job in self._jobs.values() if job.is_cancelled or job.sequence.done])

    def _fail(self, sequences: Iterable[SequenceState], error: ApiError) -> None:
        jobs = [self._jobs[sequence] for sequence in sequences if sequence in self._jobs]
        for job in jobs:
            job.error = error
        self._finish(jobs)

    def _finish(self, jobs: list[Job], unfinished: Iterable[Job] = ()) -> None:
        """Ends these jobs, and reports them together with those `unfinished` that are streamed."""
        for job in jobs:
            job.sequence.done = job.is_finished = True
            del self._jobs[job.sequence]
        if changed := [*jobs, *(job for job in unfinished if job.is_streamed)]:
            self.on_progress(changed)

    def _sample(self, sequences: list[SequenceState], logits: Tensor) -> None:
        """Samples the rows with equal settings together, and ends the jobs that are complete."""
        jobs = [self._jobs[sequence] for sequence in sequences]
        rows_by_settings = defaultdict(list)
        for row, job in enumerate(jobs):
            # A sequence holds its own limit and random numbers.
            settings = replace(job.sampling, seed=0, max_new_tokens=0)
            rows_by_settings[job.generator, settings].append(row)
        for rows in rows_by_settings.values():
            is_whole = len(rows) == len(jobs)
            self._sample_alike([jobs[row] for row in rows], logits if is_whole else logits[rows])
        ended = [
            job
            for job in jobs
            if job.sequence.done or job.error or job.is_cancelled or job.has_met_stop()
        ]
        self._finish(ended, (job for job in jobs if not job.is_finished))
        if self._is_stopping:
            self._take_arrivals()

    def _sample_alike(self, jobs: list[Job], logits: Tensor) -> None:
        try:
            jobs[0].generator.sampler(jobs[0].sampling)([job.sequence for job in jobs], logits)
        except UserError as error:  # A schema has left one of the answers no way to go on.
            if len(jobs) == 1:
                jobs[0].error = ApiError(str(error), param="response_format")
                return
            for row, job in enumerate(jobs):
                self._sample_alike([job], logits[row : row + 1])
