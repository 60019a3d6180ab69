"""The `rm` command, which deletes whole runs after asking."""

from runner import api
from runner.cli.confirmation import delete_if_confirmed, read_deletion_options
from runner.cli.parsing import Parser


def command(arguments: list[str]) -> None:
    options = read_deletion_options(Parser("rm").takes_runs("runs", "+"), arguments)
    plan = api.rm(options.runs, dry_run=True, output_dir=options.output_dir)
    delete_if_confirmed(plan, options)
