"""`Sweep`, the outcome of a sweep as the Python API returns it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.schema import Recipe
from runner.runs.folder import Run
from runner.runs.summary import Summary

if TYPE_CHECKING:
    from runner.sweeps.driver import Result
    from runner.sweeps.ranking import Ranking


@dataclass(frozen=True, repr=False)
class Sweep:
    """The outcome of a sweep. It prints as the table of its ranked trials, with the verdict."""

    winner: Run | None
    """The best model. It is None if the trials cannot be ranked, and `verdict` then says why."""
    runs: list[Run]
    """The trials' runs, best first."""
    trials: list[Summary]
    """The summaries of all trials, including those that failed before they had a folder."""
    verdict: str
    """The text that names the winner, and says how sure its lead is."""
    folder: Path
    """The sweep's folder, which holds its report, its leaderboard and `best.yaml`."""
    has_failures: bool
    """Whether a trial failed. If `sweep=auto` found a winner, diverged trials do not count."""
    ranking: "Ranking" = field(compare=False)
    """The ranked trials, with their ties and caveats, from which the sweep's table is printed."""

    @property
    def confirmed(self) -> bool:
        """Whether the winner's settings are shown to be better, which takes several seeds."""
        return self.ranking.confirmed

    @property
    def report(self) -> Path:
        """The path of the sweep's HTML report."""
        return self.folder / "report.html"

    def as_json(self) -> list[dict[str, Any]]:
        return [
            self.ranking.summary(trial).as_json() | self.ranking.standing(trial)
            for trial in self.ranking.trials
        ]

    def __repr__(self) -> str:
        from runner.report.result_text import ranking_text

        return "\n".join([ranking_text(self.ranking), "", self.verdict, *self.ranking.notes])


def sweep_of(result: "Result", recipe: Recipe) -> Sweep:
    ranking = result.ranking
    # The user has just trained these runs, so they may run the model code that the recipe allows.
    trusted = recipe.model.trust_remote_code or recipe.model.allow_pickle

    def run_of(summary: Summary) -> Run:
        return Run(Path(str(summary.path)), trusted)

    summaries = list(map(ranking.summary, ranking.trials))
    return Sweep(
        winner=run_of(ranking.winner.summary) if ranking.winner else None,
        runs=[run_of(summary) for summary in summaries if summary.id],
        trials=summaries,
        verdict=ranking.verdict,
        folder=result.folder,
        has_failures=result.has_failures,
        ranking=ranking,
    )
