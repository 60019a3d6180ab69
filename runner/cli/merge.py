"""The `merge` command, which merges a run's adapter into `model/`, or rebuilds what is damaged."""

from runner import api
from runner.cli.output import print_json
from runner.cli.parsing import Parser
from runner.report.terminal_text import short_path


def command(arguments: list[str]) -> None:
    options = Parser("merge").takes_runs("run").takes_trust().read(arguments)
    merge = api.merge(options.run, output_dir=options.output_dir, trust_code=options.trust_code)
    folder = short_path(merge.path)
    if options.json:
        print_json(merge.as_json())
    elif merge.is_new:
        print(f"{folder}: read back, its logits are within {merge.max_difference:.2g}.")
    elif merge.has_checksums:
        print(f"{folder} is already there, and its files match their checksums.")
    else:
        print(f"{folder} is already there. It has no checksums; none of its files is cut short.")
