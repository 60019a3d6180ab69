"""The `clean` command, which asks and then deletes old checkpoints and rebuildable files."""

from runner import api
from runner.cli.confirmation import delete_if_confirmed, read_deletion_options
from runner.cli.parsing import Parser
from runner.system.console import log


def command(arguments: list[str]) -> None:
    options = read_deletion_options(Parser("clean").takes_runs("runs", "*"), arguments)
    plan = api.clean(options.runs or None, dry_run=True, output_dir=options.output_dir)
    outcome = delete_if_confirmed(plan, options)
    if outcome.deleted and any(item.kind == "merged model" for item in outcome.items):
        log.info(
            "The runs work from their adapters. `python -m runner merge RUN` makes model/ again."
        )
    if not options.json:
        log.info(
            "Kept: each run's last checkpoint, and a model/ that others are built on or that "
            "cannot be made again. `rm` deletes whole runs, such as a sweep's paused trials."
        )
