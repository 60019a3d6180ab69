"""The front door: train, sweep, or let Hydra show what it composed."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from runner import experiment
from runner.cli.output import print_json, print_prose, print_rows, short_path, suggest
from runner.cli.parsing import Parser
from runner.config.compose import Composed, compose, uses_launcher
from runner.config.schema import Recipe
from runner.engine.ranks import is_leader, launched_size
from runner.errors import UserError
from runner.runs import trust
from runner.runs.folder import Run, mlflow_database, tracker_folder
from runner.runs.request import Request
from runner.scoring.metrics import score_lines
from runner.system.console import log, printable

if TYPE_CHECKING:
    from runner.sweeps.driver import Result

_SWITCHES = ("--fresh", "--multirun -m", "--run -r", "--resolve", "--hydra-help",
             "--shell-completion -sc", "--version")  # fmt: skip


def _read(arguments: list[str]) -> argparse.Namespace:
    parser = Parser().takes_recipe().takes_trust()
    for names in _SWITCHES:
        parser.add_argument(*names.split(), action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    return parser.read(arguments)


def _print_dashboard(recipe: Recipe) -> None:
    kind, output_dir = recipe.tracker.kind, Path(recipe.output_dir).absolute()
    beside = Path(sys.executable).with_name(kind)
    program = kind if shutil.which(kind) else shlex.quote(short_path(beside))
    # Opened with trackio's default, the database would go back to a write-ahead log.
    trackio = f"TRACKIO_DIR={shlex.quote(short_path(tracker_folder(output_dir)))} "
    trackio += "TRACKIO_SQLITE_JOURNAL_MODE=delete"
    commands = {
        "trackio": f"{trackio} {program} show --project {recipe.tracker.project}",
        "tensorboard": f"{program} --logdir {shlex.quote(short_path(output_dir))}",
        "mlflow": f"{program} ui --backend-store-uri {shlex.quote(mlflow_database(output_dir))}",
    }
    # A server has its own pages, and its address may hold a password.
    if kind in commands and not (kind == "mlflow" and os.environ.get("MLFLOW_TRACKING_URI")):
        print(f"Dashboard: {commands[kind]}")


def _suggest_using(run: Run) -> None:
    summary, recipe = run.summary, run.recipe
    name = run.id if run.output_dir == Path("outputs").absolute() else short_path(run.path)
    if recipe.data.has_series:
        use = ["forecast", name, "FILE"]
    else:
        use = ["generate", name, "PROMPT", *["--compare"] * bool(recipe.model.source)]
    suggest(*[["report" if recipe.scorers else "eval", name]] * bool(summary.scores), use)


def _print_run(run: Run, recipe: Recipe) -> None:
    summary = run.summary
    rows: list[tuple[str, object]] = [
        ("Run", f"{summary.name} {summary.id}, {summary.status}"),
        ("Steps", f"{summary.steps:,}" + ", stopped early" * summary.stopped_early),
        (
            "Trainable",
            f"{summary.trainable_parameters:,} parameters ({summary.trainable_percent:.2f}%)",
        ),
        ("Training loss", summary.train_loss),
    ]
    best = f" (step {summary.best_step})" * recipe.train.keep_best
    for heading, before, after, interval in score_lines(summary):
        change = f"{before} -> {after}{best}".removeprefix(" -> ")
        rows.append((heading, change + f"  (95%: {interval})" * bool(interval)))
    share = f" ({summary.peak_memory_percent}% of the card)" if summary.peak_memory_percent else ""
    rows += [
        ("Time", f"{summary.elapsed_seconds:,.0f} s, {summary.tokens_per_second:,.0f} tokens/s"),
        ("Peak memory", f"{summary.peak_memory_mb:,.0f} MB{share}"),
        *(
            ("Alert", f"{alert.title} at step {alert.step}: {alert.text}")
            for alert in summary.alerts
        ),
        ("Folder", short_path(run.path)),
    ]
    print_rows(rows)
    at = summary.best_step if recipe.train.keep_best else summary.steps
    for sample in next((row.get("samples", []) for row in run.metrics if row["step"] == at), []):
        print("\n" + printable(sample["prompt"] + "\n" * run.is_chat + sample["text"]))
    print()
    _print_dashboard(recipe)
    _suggest_using(run)


def _print_sweep(result: "Result", recipe: Recipe) -> None:
    from rich.console import Console

    from runner.report.tables import ranking_table

    ranking = result.ranking
    Console(width=None if sys.stdout.isatty() else 200).print(ranking_table(ranking))
    print_prose("", ranking.verdict, *ranking.notes, "")
    winner = ranking.winner and Run(Path(str(ranking.winner.summary.path)))
    exports = (
        [each for each in (winner.model_dir, winner.adapter_dir) if each.is_dir()] if winner else []
    )
    files = [*exports, *sorted(result.folder.glob("[!.]*"))]
    print_rows((file.name, short_path(file)) for file in files)
    _print_dashboard(recipe)
    if winner:
        _suggest_using(winner)


def _wants_sweep(composed: Composed) -> bool:
    hydra = composed.hydra
    by_hydra = getattr(hydra.mode, "name", None) == "MULTIRUN" or hydra.sweeper.get("params")
    return bool(composed.recipe.is_sweep or by_hydra)


def train_command(arguments: list[str]) -> int:
    options = _read(arguments)
    if (
        options.cfg
        or options.info
        or options.hydra_help
        or options.shell_completion
        or options.version
    ):
        from runner.cli.hydra_flags import show

        return show(options)
    request = Request(
        options.fresh, options.config_dir, trust_code=options.trust_code, arguments=arguments
    )
    if options.multirun:
        from runner.sweeps.space import read_space

        composed = read_space(options.overrides, options.config_dir).first
    else:
        composed = compose(options.overrides, options.config_dir)
    trust.require_for_recipe(composed, options.trust_code)
    if is_leader():
        composed.show_notices()
    is_sweep, recipe = options.multirun or _wants_sweep(composed), composed.recipe
    if is_sweep and launched_size() > 1:
        raise UserError("Start a sweep without torchrun, and type hardware.devices for its trials.")
    if is_sweep or uses_launcher(composed.hydra):
        from runner.sweeps.driver import Result, multirun
        from runner.sweeps.launchers import Task

        result = multirun(options.overrides, Task(request, is_single_run=not is_sweep))
        if isinstance(result, Result):
            if options.json:
                tied = result.ranking.is_tied
                print_json(
                    [
                        each.summary.as_json() | {"tied_with_winner": tied(each)}
                        for each in result.ranking.trials
                    ]
                )
                report = f"Report: {short_path(result.folder / 'report.html')}"
                log.info("\n".join([result.ranking.verdict, *result.ranking.notes, report]))
            else:
                _print_sweep(result, recipe)
            return int(result.has_failures)
    else:
        result = experiment.run(recipe, request)
    if isinstance(result, Run) and is_leader():
        print_json(result.summary.as_json()) if options.json else _print_run(result, recipe)
    return 0
