"""One trial's stretch of training, as any launcher runs it."""

import base64
import json
import logging
import os
import signal
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from runner import experiment, signals
from runner.config.compose import compose
from runner.config.schema import Recipe
from runner.console import screen
from runner.errors import Interrupted, RunnerError
from runner.evaluation.metrics import LOSS, METRICS
from runner.runs.folder import Run
from runner.runs.request import Request


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    request: Request
    quiet: bool = False

    def __call__(self) -> Run:
        if self.quiet:
            screen.setLevel(logging.ERROR)
        return experiment.run(self.recipe, self.request)

    def as_override(self) -> str:
        """The whole recipe travels with the job: editing its file cannot reach a queued trial."""
        text = json.dumps([self.recipe.model_dump(), asdict(self.request)], default=str)
        return f"++job=j{base64.b32encode(text.encode()).decode().rstrip('=')}"

    @classmethod
    def from_value(cls, value: str) -> "Job":
        recipe, request = json.loads(base64.b32decode(value[1:] + "=" * (-len(value[1:]) % 8)))
        request["config_dir"] = request["config_dir"] and Path(request["config_dir"])
        return cls(Recipe.model_validate(recipe), Request(**request))


def _run_under_submitit(job: Job) -> Run:
    import submitit

    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        job = replace(job, request=replace(job.request, fresh=False))
    if submitit.JobEnvironment().num_tasks > 1:
        submitit.helpers.TorchDistributedEnvironment().export(
            set_cuda_visible_devices=False, overwrite=True
        )
    try:
        return job()
    except Interrupted as stop:
        if stop.signal_number == signals.TIME_LIMIT:
            signal.raise_signal(stop.signal_number)  # Saved; submitit's handler now requeues.
        # Leave no result, so that a job that Slurm requeues is still waited for.
        os._exit(stop.exit_status)


@dataclass(frozen=True)
class Task:
    """The function that Hydra's launchers call."""

    request: Request
    is_single_run: bool = False

    def __call__(self, config: Any) -> Any:
        run_job = _run_under_submitit if "SUBMITIT_EXECUTOR" in os.environ else Job.__call__
        if "job" in config:
            try:
                return run_job(Job.from_value(config.job))
            except RunnerError as error:
                return error
        # Another sweeper has chosen these overrides, and wants a number to minimise.
        recipe = compose(list(HydraConfig.get().overrides.task), self.request.config_dir).recipe
        metric = METRICS.get(recipe.sweep.metric, LOSS)
        score = run_job(Job(recipe, self.request)).summary.scores.get(metric.name)
        return score and metric.cost(score)
