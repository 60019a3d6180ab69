"""Finds the choices or the schema to which a recipe or a stored run restricts generation."""

from contextlib import suppress

from runner.config.schema import Recipe
from runner.config.scores import MOST_CHOICES
from runner.data.scan import Scan, scan_data
from runner.data.schemas.json_schema import AnswerSchema
from runner.data.schemas.training_answers import given_schema
from runner.errors import UserError
from runner.runs.cache import cache_of
from runner.runs.folder import CHOICES, SCHEMA, Run
from runner.runs.lineage import changed_files
from runner.runs.trust import require_for_transforms
from runner.scoring.held_out_set import label_of


def choices_of(recipe: Recipe) -> list[str]:
    """Returns the answers that `data.choices` restricts generation to, or none if it is not set.

    With `data.choices=auto`, they are the distinct answers of the training rows, also of those
    that `data.max_rows` leaves out.
    """
    if recipe.data.choices != "auto":
        return recipe.data.choices or []
    scan = scan_data(recipe.replace("data", max_rows=None))
    choices = cache_of(recipe).value("choices", scan.folder.name, lambda: _training_labels(scan))
    if not choices:
        raise UserError("data.choices=auto: the training rows have no answers.")
    return choices


def _training_labels(scan: Scan) -> list[str]:
    """Returns the distinct, non-empty last answers of the training rows, sorted."""
    labels = set[str]()
    for _, row, held_out in scan.rows():
        if held_out or not row.messages:
            continue
        if label := label_of(row.messages[row.answers[-1]]):
            labels.add(label)
        if len(labels) > MOST_CHOICES:
            raise UserError(
                f"data.choices=auto: there are more than {MOST_CHOICES:,} different answers."
            )
    return sorted(labels)


def stored_choices(run: Run) -> list[str]:
    """Returns the answers that a finished run's generation is restricted to, if any.

    They are read from the run's folder where possible, because its training files may be gone.
    """
    if stored := run.read(CHOICES):
        return stored
    recipe = run.recipe
    if recipe.data.choices == "auto" and changed_files(run, recipe.data.train):
        raise UserError(f"{run.path / CHOICES} is lost, and the training data has changed.")
    if recipe.data.choices == "auto":
        require_for_transforms(run, recipe.data.transforms)
    return choices_of(recipe)


def schema_of(recipe: Recipe) -> AnswerSchema | None:
    """Returns the schema that a recipe trains by and restricts generation to, if it has one."""
    return scan_data(recipe).schema if recipe.data.schema else None


def stored_schema(run: Run) -> AnswerSchema | None:
    """Returns the schema that a finished run's generation is restricted to, if any.

    It is read from the run's folder where possible, because the files it came from may be gone.
    """
    recipe = run.recipe
    if not recipe.data.schema:
        return None
    for folder in (run.path, run.adapter_dir, run.model_dir):
        with suppress(UserError):
            return given_schema(recipe.replace("data", schema=str(folder / SCHEMA)).data)
    if changed_files(run, recipe.data.train):
        raise UserError(f"{run.path / SCHEMA} is lost, and the training data has changed.")
    require_for_transforms(run, recipe.data.transforms)
    return schema_of(recipe)
