"""What the Python API returns for a sweep and for an evaluation. Each prints as a table."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.errors import RunFailed
from runner.runs.folder import Run, run_for
from runner.runs.summary import Summary
from runner.scoring.eval_request import EvalRequest
from runner.sweeps.driver import Result


@dataclass(frozen=True, repr=False)
class Sweep:
    winner: Run | None
    """None if the trials cannot be ranked; `verdict` then says why."""
    runs: list[Run]
    """Best first."""
    trials: list[Summary]
    """Their summaries, and those of trials that failed before they had a folder."""
    verdict: str
    folder: Path
    _text: str

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def __repr__(self) -> str:
        return self._text

    @classmethod
    def of(cls, result: Result, recipe: Recipe) -> "Sweep":
        from rich.console import Console

        from runner.report.tables import ranking_table

        ranking = result.ranking
        trials = [each.summary for each in ranking.trials]
        if all(each.status == "failed" for each in trials):
            raise RunFailed(f"Every trial failed. The first: {trials[0].error}")
        recipe = recipe.replace(output_dir=str(result.folder.parents[1]))
        runs = [run_for(recipe, each.id) for each in trials if each.id]
        winner = run_for(recipe, str(ranking.winner.summary.id)) if ranking.winner else None
        console = Console(file=(table := io.StringIO()), width=200, force_jupyter=False)
        console.print(ranking_table(ranking))
        lines = [
            *map(str.rstrip, table.getvalue().splitlines()),
            "",
            ranking.verdict,
            *ranking.notes,
        ]
        return cls(winner, runs, trials, ranking.verdict, result.folder, "\n".join(lines))


@dataclass(frozen=True)
class Scores:
    id: str | None
    """None for a base."""
    name: str
    examples: int
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    p_values: dict[str, dict[str, float]]
    """Against `base` and the first run, by score."""
    predictions: list[dict[str, Any]] = field(repr=False)
    """Each row's own fields and its `prediction`, where answers were generated."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    runs: list[Scores]
    bases: list[Scores]
    rows: list[dict[str, Any]]
    """As `eval --json` prints them."""
    _text: str

    @property
    def scores(self) -> dict[str, float]:
        """The first run's."""
        return self.runs[0].scores

    @property
    def predictions(self) -> list[dict[str, Any]]:
        return self.runs[0].predictions

    def __repr__(self) -> str:
        return self._text

    @classmethod
    def of(cls, cases: list[EvalRequest], wants_predictions: bool) -> "Evaluation":
        from runner.cli.evaluating import print_results
        from runner.evaluation import evaluate

        results = list(evaluate(cases, wants_predictions))
        rows, found = [result.as_json() for result, _ in results], []
        for (result, _), row in zip(results, rows, strict=True):
            own = {name: row[name] for name in ("id", "name", "examples", "intervals", "p_values")}
            scores = {name: x for name, x in row.items() if name not in own and name != "kind"}
            said = [each.fields | {"prediction": each.answer} for each in result.scored.predictions]
            found.append(Scores(**own, scores=scores, predictions=said))
        with redirect_stdout(io.StringIO()) as text:
            print_results(results)
        runs, bases = ([each for each in found if bool(each.id) == own] for own in (True, False))
        return cls(runs, bases, rows, text.getvalue().rstrip())
