"""The `recipes` command, which lists the recipes and config group choices, or all recipe keys."""

from runner import api
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser


def _print_catalog(catalog: api.Catalog) -> None:
    """Prints each recipe and Hydra config group choice as `group=name`, with its description.

    A blank line separates the groups.
    """
    rows = [(f"recipe={name}", description) for name, description in catalog.recipes.items()]
    for group, descriptions in catalog.options.items():
        rows.append(("", ""))
        rows += [(f"{group}={name}", description) for name, description in descriptions.items()]
    print_rows(rows)


def command(arguments: list[str]) -> None:
    parser = Parser("recipes").takes_config_dir()
    parser.add_argument("--keys", action="store_true", help="list every key instead")
    parser.add_argument(
        "--schema", action="store_true", help="print the JSON Schema of a recipe file"
    )
    options = parser.read(arguments)
    if options.schema or (options.keys and options.json):
        print_json(api.recipe_schema())
    elif options.keys:
        print(api.recipe_keys(), end="")
    elif options.json:
        print_json(api.recipes(config_dir=options.config_dir).as_json())
    else:
        _print_catalog(api.recipes(config_dir=options.config_dir))
