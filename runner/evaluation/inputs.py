"""The data for `eval` and `forecast`, read before any model library is imported."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.compose import compose
from runner.config.objectives import Sft
from runner.config.overrides import quote
from runner.config.schema import Data, Recipe
from runner.config.scores import FORECAST_ERROR, Entry, name_of, targets_of
from runner.config.sources import Column, Source
from runner.config.user_code import own_files
from runner.console import log
from runner.data.reading import NumberSeries, read_series
from runner.data.rows import BadRow
from runner.data.scan import first_notes
from runner.errors import UserError
from runner.evaluation import sets
from runner.runs.folder import Run


@dataclass(frozen=True)
class Case:
    run: Run
    recipe: Recipe
    """The run's, with what was typed."""
    sets: list[sets.HeldOutSet]


def _require_own_code(run: Run, entries: Sequence[Entry], are_metrics: bool) -> None:
    """Anyone may have written a run's recipe, and it could name any function of any library."""
    key, role = ("metrics", "metric") if are_metrics else ("objective.rewards", "reward")
    for target in targets_of(entries):
        try:
            files = own_files(target).values()
        except UserError as error:
            raise UserError(
                f"{key}: {target}: {error}." + " metrics=[] leaves it out." * are_metrics
            ) from None
        if not files or not all(
            file.is_relative_to(Path.cwd()) and not file.is_relative_to(run.path) for file in files
        ):
            raise UserError(
                f"The run's {role} {target} is not from the working folder. To run it, type "
                f"--trust-code{'; to leave it out, metrics=[]' * are_metrics}."
            )


def _sets_at_hand(recipe: Recipe) -> Iterator[tuple[str, list[Source]]]:
    """A run may have been handed on without the files of its further sets."""
    for name, sources in recipe.data.also_eval.items():
        try:
            _ = [source.files() for source in sources if not source.on_hub]
            yield name, sources
        except UserError as error:
            log.warning(f"data.also_eval.{name} is left out. {error}")


def evaluation_case(
    run: Run, overrides: list[str], exact_match: bool, wants_answers: bool, trust_code: bool
) -> Case:
    """The rows to score a run on: `data.eval`, or else those that it held out."""
    typed = [each.lstrip("+~").partition("=")[0] for each in overrides]
    if others := [key for key in typed if not key.startswith("data.") and key != "metrics"]:
        raise UserError(
            f"{others[0]}: eval takes only metrics and keys under data, as data.eval=FILE."
        )
    saved = f"recipe={quote(str(run.path / 'recipe.yaml'))}"
    recipe = compose(
        [
            saved,
            "train.best_by=eval_loss",
            "train.keep_best=false",
            "train.patience=null",
            *overrides,
        ]
    ).recipe
    recipe = recipe.replace(output_dir=str(run.output_dir))
    if not any(key.startswith("data.also_eval") for key in typed):
        recipe = recipe.replace("data", also_eval=dict(_sets_at_hand(recipe)))
    answered = exact_match or wants_answers
    if not (
        recipe.data.eval or run.summary.eval_examples or (recipe.data.also_eval and not answered)
    ):
        raise UserError(f"{run.path} held nothing out; type data.eval=FILE.")
    scan = sets.main_scan(recipe)
    is_text = scan and not sets.HeldOutSet("", scan).has_answers
    if is_text and answered:
        flag = "--exact-match" if exact_match else "--out"
        raise UserError(f"{flag} needs questions and answers; this data is plain text.")
    if is_text and recipe.rewards:  # There is no prompt to earn a reward on.
        recipe = recipe.replace(objective=Sft()).replace("sweep", metric="auto")
    if scan and is_text and "metrics" not in typed:
        kept = [
            each for each in recipe.metrics if each == FORECAST_ERROR and "series" in scan.formats
        ]
        if recipe.metrics and not kept:
            log.info("This data has no answers, so only its losses are scored.")
        recipe = recipe.replace(metrics=kept).replace("data", choices=None)
    if exact_match and "exact_match" not in map(name_of, recipe.metrics):
        recipe = recipe.replace(metrics=[*recipe.metrics, "exact_match"])
    if recipe.data.choices == run.recipe.data.choices == "auto":
        recipe = recipe.replace("data", choices=sets.stored_choices(run))
    if not trust_code:
        _require_own_code(run, [] if "metrics" in typed else recipe.metrics, are_metrics=True)
        _require_own_code(run, recipe.rewards, are_metrics=False)
    sets.warn_about_sets(recipe, found := sets.held_out_sets(recipe))
    sets.import_metrics(recipe)
    return Case(run, recipe, found)


def read_all_series(
    file: str, column: str | None, names: str | None, trained_on: Data
) -> list[NumberSeries]:
    """Columns that are not named are those that the run was trained on, if the file has them."""
    typed: dict[Column, str | None] = {"values": column, "series": names}
    source = Source(path=file, columns={field: name for field, name in typed.items() if name})
    trained = (
        each for each in map(trained_on.complete, trained_on.train) if each.format == "series"
    )
    found = []
    for each in read_series(source, trained_on.ignore, next(trained).columns):
        if isinstance(each, BadRow):
            raise UserError(f"{each.source}: {each.reason}")
        found.append(each)
    for note in first_notes([note for each in found for note in each.notes]):
        log.warning(note)
    return found
