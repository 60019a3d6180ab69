"""The default command, as in `python -m runner recipe=NAME`, which trains or sweeps a recipe."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_prose, print_rows, suggest
from runner.cli.parsing import Parser
from runner.config.schema import Recipe
from runner.distributed.ranks import is_leader
from runner.report.terminal_text import short_path
from runner.runs.folder import Run, mlflow_database, tracker_folder
from runner.runs.summary import Summary
from runner.scoring.metrics import score_lines
from runner.system.console import count, log, printable

_SWITCHES = ("--fresh", "--multirun -m", "--run -r", "--resolve", "--hydra-help", "--version")
_INFORMATIONAL_FLAGS = ("cfg", "info", "hydra_help", "version")


def _read(arguments: list[str]) -> argparse.Namespace:
    parser = Parser().takes_recipe().takes_primary_config().takes_trust()
    for names in _SWITCHES:
        parser.add_argument(*names.split(), action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    return parser.read(arguments)


def _print_dashboard(recipe: Recipe) -> None:
    """Prints the shell command that opens the tracker's local dashboard, if it has one."""
    kind = recipe.tracker.kind
    output_dir = Path(recipe.output_dir).absolute()
    beside_python = Path(sys.executable).with_name(kind)
    program = kind if shutil.which(kind) else shlex.quote(short_path(beside_python))
    if kind == "trackio":
        folder = shlex.quote(short_path(tracker_folder(output_dir)))
        # With trackio's default journal mode, the database would go back to a write-ahead log.
        variables = f"TRACKIO_DIR={folder} TRACKIO_SQLITE_JOURNAL_MODE=delete"
        print(f"Dashboard: {variables} {program} show --project {recipe.tracker.project}")
    elif kind == "tensorboard":
        print(f"Dashboard: {program} --logdir {shlex.quote(short_path(output_dir))}")
    elif kind == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
        # An MLflow server is not named: it has its own pages, and its address may hold a password.
        database = shlex.quote(mlflow_database(output_dir))
        print(f"Dashboard: {program} ui --backend-store-uri {database}")


def _suggest_next_steps(run: Run) -> None:
    recipe = run.recipe
    name = run.id if run.output_dir == Path("outputs").absolute() else short_path(run.path)
    commands = []
    if run.summary.scores:
        commands.append(["report" if recipe.scorers else "eval", name])
    if recipe.data.has_series:
        commands.append(["forecast", name, "FILE"])
    elif recipe.model.source:
        commands.append(["generate", name, "PROMPT", "--compare"])
    else:
        commands.append(["generate", name, "PROMPT"])
    suggest(*commands)


def _summary_rows(summary: Summary, keeps_best: bool) -> list[tuple[str, object]]:
    """Returns the labelled lines that describe a run's training, its scores and its cost."""
    early = ", stopped early" if summary.stopped_early else ""
    trainable = f"{summary.trainable_parameters:,} parameters ({summary.trainable_percent:.2f}%)"
    rows: list[tuple[str, object]] = [
        ("Run", f"{summary.name} {summary.id}, {summary.status}"),
        ("Steps", f"{summary.steps:,}{early}"),
        ("Trainable", trainable),
        ("Training loss", summary.train_loss),
    ]
    for heading, before, after, interval in score_lines(summary):
        text = f"{before} -> {after}" if before else after
        if keeps_best:
            text += f" (step {summary.best_step})"
        if interval:
            text += f"  (95%: {interval})"
        rows.append((heading, text))
    for name, overlap in summary.overlap.items():
        held_out = f"the set {name}" if name else "the held-out set"
        trained = "had a prompt that was trained on, so its scores may be too good"
        rows.append(("Overlap", f"{count(overlap, 'row')} of {held_out} {trained}"))
    share = f" ({summary.peak_memory_percent}% of the card)" if summary.peak_memory_percent else ""
    rows += [
        ("Time", f"{summary.elapsed_seconds:,.0f} s, {summary.tokens_per_second:,.0f} tokens/s"),
        ("Peak memory", f"{summary.peak_memory_mb:,.0f} MB{share}"),
    ]
    for alert in summary.alerts:
        rows.append(("Alert", f"{alert.title} at step {alert.step}: {alert.text}"))
    return rows


def _print_samples(run: Run, step: int | None) -> None:
    """Prints the sample generations that the run logged at this step."""
    logged = next((row for row in run.metrics if row["step"] == step), {})
    separator = "\n" if run.is_chat else ""
    for sample in logged.get("samples", []):
        print("\n" + printable(sample["prompt"] + separator + sample["text"]))


def _print_run(run: Run, recipe: Recipe) -> None:
    summary = run.summary
    keeps_best = recipe.train.keep_best
    print_rows([*_summary_rows(summary, keeps_best), ("Folder", short_path(run.path))])
    _print_samples(run, summary.best_step if keeps_best else summary.steps)
    print()
    _print_dashboard(recipe)
    _suggest_next_steps(run)


def _print_sweep(sweep: api.Sweep, recipe: Recipe) -> None:
    from rich.console import Console

    from runner.report.result_text import UNWRAPPED_WIDTH
    from runner.report.tables import ranking_table

    width = None if sys.stdout.isatty() else UNWRAPPED_WIDTH
    Console(width=width).print(ranking_table(sweep.ranking))
    print_prose("", sweep.verdict, *sweep.ranking.notes, "")
    winner = sweep.winner
    paths = []
    if winner:
        paths += [folder for folder in (winner.model_dir, winner.adapter_dir) if folder.is_dir()]
    paths += sorted(sweep.folder.glob("[!.]*"))
    print_rows((path.name, short_path(path)) for path in paths)
    _print_dashboard(recipe)
    if winner:
        _suggest_next_steps(winner)


def command(arguments: list[str]) -> int:
    """Trains or sweeps, prints the result, and returns the exit status: 1 if a trial failed."""
    options = _read(arguments)
    if any(getattr(options, flag) for flag in _INFORMATIONAL_FLAGS):
        from runner.cli.hydra_flags import show

        show(options)
        return 0
    result = api.train(
        None,
        options.overrides,
        multirun=options.multirun,
        fresh=options.fresh,
        trust_code=options.trust_code,
        config_dir=options.config_dir,
        command_line=arguments,
    )
    if sweep := result.sweep:
        if options.json:
            print_json(sweep.as_json())
            report = f"Report: {short_path(sweep.report)}"
            log.info("\n".join([sweep.verdict, *sweep.ranking.notes, report]))
        else:
            _print_sweep(sweep, result.recipe)
        return 1 if sweep.has_failures else 0
    if result.run and is_leader():
        if options.json:
            print_json(result.run.summary.as_json())
        else:
            _print_run(result.run, result.recipe)
    return 0
