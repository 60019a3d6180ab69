"""Defines a sweep's jobs, and runs them through a Hydra launcher such as submitit."""

import base64
import json
import logging
import os
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins

from runner import experiment
from runner.config.compose import compose
from runner.config.keys import flatten
from runner.config.overrides import parse_overrides, spell
from runner.config.schema import Hardware, Recipe
from runner.config.yaml_files import escape, recipe_settings
from runner.errors import Interrupted, RunFailed, RunnerError, first_line
from runner.runs.folder import Run
from runner.runs.request import Request
from runner.scoring.metrics import metric_named
from runner.system import signals
from runner.system.console import count, log, screen


@dataclass(frozen=True)
class Job:
    """A callable that trains one recipe, either up to a step where it pauses or to the end."""

    recipe: Recipe
    request: Request
    quiet: bool = False
    """Whether the job shows only errors on the screen."""
    steps: range | None = None
    """The training steps that the job will take, or None if they are not known yet."""

    def __call__(self) -> Run:
        screen.setLevel(logging.ERROR if self.quiet else logging.INFO)
        return experiment.run(self.recipe, self.request)

    def as_override(self) -> str:
        """Returns the job encoded as one Hydra override, for a launcher to pass on.

        The override holds the whole recipe, so editing its file cannot change a queued trial.
        """
        text = json.dumps([self.recipe.model_dump(), asdict(self.request)], default=str)
        return f"++job=j{base64.b32encode(text.encode()).decode().rstrip('=')}"

    @classmethod
    def from_value(cls, value: str) -> "Job":
        """Returns the job that `as_override` has encoded in this value."""
        encoded = value.removeprefix("j")
        padding = "=" * (-len(encoded) % 8)
        recipe, request = json.loads(base64.b32decode(encoded + padding))
        if request["config_dir"]:
            request["config_dir"] = Path(request["config_dir"])
        return cls(Recipe.model_validate(recipe), Request(**request))


def _run_under_submitit(job: Job) -> Run:
    """Runs a job inside a submitit task, in such a way that Slurm can requeue and resume it."""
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
            # The run is saved, so submitit's handler can requeue the job.
            signal.raise_signal(stop.signal_number)
        # Leave no result, so that a job that Slurm requeues is still waited for.
        os._exit(stop.exit_status)


@dataclass(frozen=True)
class Task:
    """The function that Hydra's launchers call to run one job from its composed config."""

    request: Request
    overrides: list[str]
    """The command-line overrides, with all the values that they sweep over."""
    is_single_run: bool = False
    """Whether the command is no sweep, and only sends one run to a launcher."""

    def _with_chosen_values(self) -> list[str]:
        """Returns the command's overrides, with the values that another sweeper gave this job."""
        chosen = {
            override.key_or_group: str(override.input_line).lstrip("+")
            for override in parse_overrides(list(HydraConfig.get().overrides.task))
        }
        lines = []
        for override in parse_overrides(self.overrides):
            line = chosen.pop(override.key_or_group, "")
            lines.append(line if override.is_sweep_override() else str(override.input_line))
        return [*chosen.values(), *lines]

    def __call__(self, config: Any) -> Any:
        run_job = _run_under_submitit if "SUBMITIT_EXECUTOR" in os.environ else Job.__call__
        if "job" in config:
            try:
                return run_job(Job.from_value(config.job))
            except RunnerError as error:
                return error
        # Another sweeper has chosen these overrides, and wants a number to minimise.
        recipe = compose(self._with_chosen_values(), self.request.config_dir).recipe
        name = recipe.objective.scores[0] if recipe.sweep.metric == "auto" else recipe.sweep.metric
        metric = metric_named(name, recipe.scorers)
        score = run_job(Job(recipe, self.request)).summary.scores.get(metric.name)
        return score and metric.cost(score)


Report = Callable[[int, Run | RunnerError], None]
"""A callback that receives a job's index in the launched list, and its run or its error."""
_REQUEUES = 100
# Slurm's default, one core and its share of memory, would starve a GPU and kill the merge.
_CORES_PER_GPU = 4
_GB_PER_GPU = 32
_GPU_KEYS = ("gres", "gpus_per_task", "gpus_per_node")
# Slurm refuses a job that asks for one resource in two ways.
_EXCLUDED_BY = {
    "gpus_per_node": ("gres", "gpus_per_task"),
    "cpus_per_task": ("cpus_per_gpu",),
    "mem_gb": ("mem_per_gpu", "mem_per_cpu"),
}


def ask_for_resources(launcher: Any, hardware: Hardware) -> None:
    """Sets submitit's nodes, GPUs, cores and memory from `hardware`, unless the user set them."""
    one_task = hardware.nodes == 1  # On one node, the runner starts the ranks itself.
    on_gpu = hardware.device == "cuda" or any(map(launcher.get, _GPU_KEYS))
    cores = hardware.threads or (_CORES_PER_GPU if on_gpu else 1)
    wanted = {
        "nodes": hardware.nodes,
        "tasks_per_node": 1 if one_task else hardware.devices,
        "cpus_per_task": cores * hardware.devices if one_task else cores,
        "gpus_per_node": hardware.devices if hardware.device == "cuda" else None,
        "mem_gb": _GB_PER_GPU * hardware.devices if on_gpu else None,
        "max_num_timeout": _REQUEUES,
    }
    for key, value in wanted.items():
        default = {"nodes": 1, "tasks_per_node": 1, "max_num_timeout": 0}.get(key)
        is_excluded = any(map(launcher.get, _EXCLUDED_BY.get(key, ())))
        if key in launcher and launcher[key] == default and not is_excluded:
            launcher[key] = value


def _own_values(job: Job, config: Any) -> list[str]:
    """Returns the overrides that put a job's own numbers and texts into the sweep's config.

    The job itself reads its recipe from `Job.as_override`, but Hydra's callbacks read that
    config, which is the first trial's.
    """
    if not config.hydra.callbacks:
        return []
    return [
        f"++{key}={spell(escape(value))}"
        for key, value in flatten(recipe_settings(job.recipe)).items()
        if key.count(".") < 2 and isinstance(value, str | int | float)
    ]


@dataclass
class HydraLauncher:
    """Runs a sweep's jobs through the launcher that `hydra/launcher` names."""

    task: Task
    context: Any
    config: Any
    launched: int = 0
    """The number of jobs launched so far, from which Hydra numbers the next ones."""

    def _launch(self, jobs: list[Job]) -> list[Run | RunnerError]:
        config = self.config.copy()
        if "submitit" in config.hydra.launcher._target_:
            ask_for_resources(config.hydra.launcher, jobs[0].recipe.hardware)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=self.context, task_function=self.task, config=config
        )
        # The job's own Hydra settings, such as callbacks, may come from any of the chosen files.
        shared = list(config.hydra.overrides.task)
        overrides = [[*shared, *_own_values(job, config), job.as_override()] for job in jobs]
        first = self.launched
        self.launched += len(jobs)
        results = launcher.launch(overrides, first)
        return [result.return_value for result in results]

    def launch(self, jobs: list[Job], report: Report) -> None:
        """Runs the jobs and reports each outcome.

        Jobs with different hardware are launched apart, as a launch asks for one set of resources.
        """
        by_hardware: dict[Hardware, list[int]] = {}
        for number, job in enumerate(jobs):
            by_hardware.setdefault(job.recipe.hardware, []).append(number)
        for numbers in by_hardware.values():
            log.info(f"Launching {count(len(numbers), 'job')}; logs: {self.config.hydra.sweep.dir}")
            outcomes = self._launch_despite_deaths([jobs[number] for number in numbers])
            for number, outcome in zip(numbers, outcomes, strict=True):
                report(number, outcome)

    def _launch_despite_deaths(self, jobs: list[Job]) -> list[Run | RunnerError]:
        """Returns each job's run or error, even if one job crashes and the launcher raises."""
        try:
            return self._launch(jobs)
        except Exception as error:
            if len(jobs) == 1:
                return [RunFailed(f"The launcher failed: {first_line(error)}")]
        # The launcher does not say which job died, so each is launched again alone. The finished
        # ones return at once.
        again = [replace(job, request=replace(job.request, fresh=False)) for job in jobs]
        return [self._launch_despite_deaths([job])[0] for job in again]
