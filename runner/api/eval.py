"""`evaluate`: scoring finished runs, their base models and any other models on any data."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.api.calls import (
    Overrides,
    Rows,
    RunReference,
    api_function,
    as_run_list,
)
from runner.api.eval_cases import cases_for
from runner.api.named_models import open_models
from runner.config.python_values import as_override_arguments
from runner.data.files.image_paths import with_moved_images
from runner.data.files.in_memory import save_rows
from runner.data.files.records import normalize_name
from runner.data.files.transforms import as_in_file
from runner.data.files.writer import (
    check_destination,
    warn_of_taken_names,
    with_columns,
    write_rows,
)
from runner.data.rows.formats import known_names
from runner.data.rows.row import images_of
from runner.data.rows.row_flags import ROW_FLAGS
from runner.endpoints.api_keys import allow_key_for_overrides
from runner.errors import UserError
from runner.evaluation import Case, Result
from runner.evaluation import evaluate as score_and_compare
from runner.report.result_text import evaluation_text
from runner.report.terminal_text import short_path
from runner.runs.destinations import files_read_by
from runner.scoring.eval_request import EvalRequest
from runner.system.console import count, log, printable

_FIELDS_BESIDE_SCORES = (
    "kind",
    "id",
    "name",
    "examples",
    "intervals",
    "no_interval_because",
    "p_values",
)
_NAMES_THAT_ARE_READ = known_names("answers") | known_names("pairs") | ROW_FLAGS


@dataclass(frozen=True)
class Scores:
    """The scores of one model, which is a run, a base or any other model, on the evaluated rows."""

    id: str | None
    """The run's id, or None for any other model."""
    name: str
    """The recipe's name, the source of a base model, or the name of another model."""
    examples: int
    """The number of examples that were scored."""
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    """The 95% interval of each score that has one."""
    p_values: dict[str, dict[str, float]]
    """The p-values of this model's scores against its base and the first one given to `evaluate`.

    The outer keys are `base` and that one's id or name, and the inner keys are the scores' names.
    """
    predictions: list[dict[str, Any]] = field(repr=False)
    """Each row with the columns that `--out` adds. It is empty if no answer was generated."""
    no_interval_because: dict[str, str] = field(default_factory=dict)
    """The reason for each score that has no interval."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of some runs and of their base models. It prints as `eval`'s table."""

    runs: list[Scores]
    """The scores of the runs and the other models that were named, in that order."""
    bases: list[Scores]
    """The scores of the base models. A base that several runs share is listed once."""
    rows: list[dict[str, Any]]
    """One dict for each scored model, as `eval --json` prints them."""
    verdicts: list[str]
    """A sentence for each comparison of a run with its base model, or with the first run listed."""

    @property
    def scores(self) -> dict[str, float]:
        """The scores of the first run that was passed to `evaluate`."""
        return self.runs[0].scores

    @property
    def predictions(self) -> list[dict[str, Any]]:
        """The rows that the first run passed to `evaluate` answered, each with its `prediction`."""
        return self.runs[0].predictions

    def as_json(self) -> list[dict[str, Any]]:
        return self.rows

    def __repr__(self) -> str:
        lines = [evaluation_text(self.rows), "", *map(printable, self.verdicts)]
        return "\n".join(lines).rstrip()


def _columns_of(result: Result) -> dict[str, list[Any]]:
    """Returns the columns that one model adds to the rows: its answers, and their scores."""
    predictions = result.scored.predictions
    columns: dict[str, list[Any]] = {"prediction": [each.answer for each in predictions]}
    if result.case.sets[0].choices:
        columns["confidence"] = [each.confidence for each in predictions]
    for name, values in result.scored.values.items():
        # Under a name such as `input`, the scores would be read back as a part of the row.
        is_taken = name in columns or normalize_name(name) in _NAMES_THAT_ARE_READ
        columns[f"{name}_score" if is_taken else name] = values
        if predictions and name in predictions[0].reasons:
            columns[f"{name}_reason"] = [each.reasons[name] for each in predictions]
    return columns


def _answered_rows(result: Result) -> list[dict[str, Any]]:
    return [as_in_file(prediction.fields) for prediction in result.scored.predictions]


def _scores_of(result: Result, row: dict[str, Any]) -> Scores:
    """Returns one model's scores, from its result and that result's JSON row."""
    return Scores(
        id=row["id"],
        name=row["name"],
        examples=row["examples"],
        scores={name: value for name, value in row.items() if name not in _FIELDS_BESIDE_SCORES},
        intervals=row["intervals"],
        no_interval_because=row["no_interval_because"],
        p_values=row["p_values"],
        predictions=with_columns(_answered_rows(result), _columns_of(result)),
    )


def _evaluation_of(compared: list[tuple[Result, list[Result]]]) -> Evaluation:
    """Builds the evaluation from each model's result and the results that it is compared with."""
    evaluation = Evaluation(runs=[], bases=[], rows=[], verdicts=[])
    for result, others in compared:
        row = result.as_json()
        evaluation.rows.append(row)
        models = evaluation.bases if result.is_base else evaluation.runs
        models.append(_scores_of(result, row))
        for other in others:
            verdict = "; ".join(result.verdicts_against(other))
            evaluation.verdicts.append(f"{result.label} against {other.label}: {verdict}.")
    return evaluation


def _check_prediction_file(path: Path, requests: list[Case]) -> None:
    """Refuses an `--out` file that would overwrite an input, or mix runs' different eval rows."""
    inputs = (file for request in requests for file in files_read_by(request.recipe))
    runs = [request.run for request in requests if isinstance(request, EvalRequest)]
    check_destination(path, runs, inputs)
    row_sources = {
        tuple(question.prompt.source for question in request.sets[0].questions)
        for request in requests
    }
    if len(row_sources) > 1:
        raise UserError("--out: these runs held out different rows. Type data.eval=FILE.")


def _write_predictions(path: Path, results: list[Result]) -> None:
    """Writes the evaluated rows to a file, with each run's predictions and their scores."""
    columns: dict[str, list[Any]] = {}
    for result in results:
        suffix = f"_{result.label}" if result.run else f"_of_{result.label}"
        if len(results) == 1:
            suffix = ""
        columns |= {name + suffix: values for name, values in _columns_of(result).items()}
    rows = _answered_rows(results[0])
    data = results[0].case.recipe.data
    local_sources = [source for source in data.eval or data.train if not source.on_hub]
    files = [file for source in local_sources for file in source.files()]
    if any(images_of(question.prompt.messages) for question in results[0].case.sets[0].questions):
        folders = [
            *(source.local_path for source in local_sources),
            *(file.parent for file in files),
        ]
        rows = with_moved_images(rows, list(dict.fromkeys(folders)), path.parent)
    write_rows(path, rows, columns, files)
    log.info(f"Wrote {count(len(rows), 'row')} to {short_path(path)}.")


def _score(
    requests: list[Case], wants_predictions: bool, with_bases: bool, out: Path | None
) -> Evaluation:
    if out:
        _check_prediction_file(out, requests)
    compared = list(score_and_compare(requests, wants_predictions, with_bases))
    if out:
        _write_predictions(out, [result for result, _ in compared if not result.is_base])
    elif wants_predictions:
        for result, _ in compared:
            warn_of_taken_names(_answered_rows(result), _columns_of(result))
    return _evaluation_of(compared)


@contextmanager
def scoring_overrides(
    overrides: Overrides, rows: Rows | None, metrics: Sequence[Any] | None = None
) -> Iterator[list[str]]:
    """Yields the overrides for a run's rows and metrics. Rows in memory get a temporary file."""
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {}
        if metrics is not None:
            settings["metrics"] = metrics
        if rows is not None:
            settings["data.eval"] = save_rows("data", rows, Path(folder))
        lines = [*as_override_arguments(overrides), *as_override_arguments(settings)]
        allow_key_for_overrides(lines)
        yield lines


@api_function
def evaluate(
    run: RunReference | Sequence[RunReference],
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    metrics: Sequence[Any] | None = None,
    predictions: bool = False,
    exact_match: bool = False,
    base: bool = True,
    endpoint: str | None = None,
    out: str | Path | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Evaluation:
    """Scores one or more runs and their base models on `data`, or else on their held-out rows.

    `eval_data` is another name for `data`. `metrics` replaces the runs' metrics, and `exact_match`
    adds the exact-match metric. `predictions` generates answers even if no metric needs them, and
    `out` also writes them to a file. `base=False` leaves the base models out.

    A Hub id, a model's folder or a model at `endpoint` can stand in place of a run. It takes the
    data and the metrics of the first run, if there is one.
    """
    if data is not None and eval_data is not None:
        raise UserError("data and eval_data both name the rows to score; give one.")
    rows = data if eval_data is None else eval_data
    references = as_run_list(run)
    if not references:
        raise UserError("evaluate needs at least one run.")
    models = open_models(references, output_dir, trust_code, endpoint)
    wants_predictions = predictions or bool(out)
    with scoring_overrides(overrides, rows, metrics) as lines:
        cases = cases_for(models, lines, exact_match, wants_predictions, output_dir, trust_code)
        return _score(cases, wants_predictions, base, Path(out) if out else None)
