"""`recipes` and `init`."""

from runner.cli.output import print_json, print_rows, suggest
from runner.cli.parsing import Parser
from runner.config import schema_docs
from runner.config.library import GROUPS, Library, description
from runner.starter import write_recipe
from runner.system.console import log


def recipes_command(arguments: list[str]) -> None:
    parser = Parser("recipes").takes_config_dir()
    parser.add_argument("--keys", action="store_true", help="list every key instead")
    parser.add_argument(
        "--schema", action="store_true", help="print the JSON Schema of a recipe file"
    )
    options = parser.read(arguments)
    if options.schema or (options.keys and options.json):
        print_json(schema_docs.json_schema())
    elif options.keys:
        print(schema_docs.key_reference(), end="")
    else:
        library = Library(options.config_dir)
        found = {
            group: {name: description(file) for name, file in library.options(group).items()}
            for group in ("recipe", *GROUPS)
        }
        if options.json:
            print_json(found)
            return
        rows = [
            [(f"{group}={name}", line) for name, line in found[group].items()] for group in found
        ]
        print_rows([row for group in rows for row in [("", ""), *group]][1:])


def init_command(arguments: list[str]) -> None:
    parser = Parser("init")
    parser.add_argument("name", metavar="NAME")
    options = parser.takes_recipe().read(arguments)
    path = write_recipe(options.name, options.overrides, options.config_dir)
    if options.json:
        print_json({"name": options.name, "path": str(path.absolute())})
    else:
        print(path.read_text(encoding="utf-8"))
    log.info(f"Wrote {path}.")
    suggest(["check", f"recipe={options.name}"])
