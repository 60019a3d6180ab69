"""The `init` command, which writes a first recipe for the user's data."""

from runner import api
from runner.cli.output import print_json, suggest
from runner.cli.parsing import Parser
from runner.report.terminal_text import short_path
from runner.system.console import log


def command(arguments: list[str]) -> None:
    parser = Parser("init")
    parser.add_argument("name", metavar="NAME")
    options = parser.takes_recipe().read(arguments)
    recipe = api.init(options.name, options.overrides, config_dir=options.config_dir)
    if options.json:
        print_json(recipe.as_json())
    else:
        print(recipe.path.read_text(encoding="utf-8"))
    log.info(f"Wrote {short_path(recipe.path)}.")
    suggest(["check", f"recipe={recipe.name}"])
