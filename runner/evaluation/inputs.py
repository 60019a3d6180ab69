"""The data for `eval` and `forecast`, read before any model library is imported."""

from runner.config.compose import compose
from runner.config.inputs import with_absolute_paths
from runner.config.overrides import quote
from runner.config.schema import Data, Recipe
from runner.config.sources import Source
from runner.data.reading import NumberSeries, read_series
from runner.data.rows import BadRow
from runner.data.scan import Scan, scan_data
from runner.errors import UserError
from runner.runs.folder import Run


def evaluation_case(run: Run, overrides: list[str]) -> tuple[Run, Recipe, Scan]:
    """The rows to score a run on: `data.eval`, or else those that it held out."""
    if others := [each for each in overrides if not each.lstrip("+~").startswith("data.")]:
        raise UserError(f"{others[0]}: eval takes only keys under data, such as data.eval=FILE.")
    recipe = compose([f"recipe={quote(str(run.path / 'recipe.yaml'))}", *overrides]).recipe
    recipe = recipe.replace(output_dir=str(run.output_dir))
    if sources := recipe.data.eval:  # The training files need not be here any more.
        recipe = recipe.replace("data", train=sources, eval=None, holdout=0.0, group_by=None)
    elif not run.summary.eval_examples:
        raise UserError(f"{run.path} held nothing out; type data.eval=FILE.")
    try:
        recipe = with_absolute_paths(recipe.replace("vocab", tokens=None))
    except UserError as error:
        raise UserError(
            str(error).replace("data.train", "data.eval" if sources else "data.train")
        ) from None
    return run, recipe, scan_data(recipe)


def read_all_series(file: str, column: str | None, trained_on: Data) -> list[NumberSeries]:
    """Without `column`: the only numeric one, or else the one that the run was trained on."""
    source = Source(path=file, format="series", columns={"values": column} if column else {})
    try:
        found = list(read_series(source))
    except UserError:
        if column or "values" not in trained_on.columns:
            raise
        return read_all_series(file, trained_on.columns["values"], trained_on)
    for each in found:
        if isinstance(each, BadRow):
            raise UserError(f"{each.source}: {each.reason}")
    return [each for each in found if isinstance(each, NumberSeries)]
