"""Trains a recipe on each series, and forecasts from every held-out start. Prints a table.

    python benchmarks/forecasts.py timeseries_vocab elnino.csv sample:series.csv --seeds 1 2 3

Errors are means over every start and every step of the horizon. Where the run itself scored only
some of the starts, a backtest scores them all, from 4 paths each to save time.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from measuring import measure

from runner.config.sources import Source
from runner.runs.folder import Run
from runner.series.reader import read_series


def scores_of(recipe: str, file: str, seed: int, overrides: list[str]) -> dict:
    settings = [f"recipe={recipe}", f"data.train={file}", f"seed={seed}", *overrides]
    done = measure("-m", "runner", *settings, "--json")
    summary = json.loads(done.output)
    data, scores = Run(Path(summary["path"])).recipe.data, summary["scores"]
    (series,) = read_series(Source(path=file, columns=data.columns))
    starts = max(1, round(len(series.values) * data.holdout) - data.series.horizon + 1)
    if starts > summary["eval_examples"]:
        flags = [f"--backtest={starts}", "--every=1", "--samples=4", "--json"]
        (scores,) = json.loads(
            measure("-m", "runner", "forecast", summary["path"], file, *flags).output
        )
        assert not scores["values_trained_on"]
        scores["forecast_error"] = scores["mean_absolute_error"]
    return scores | {"starts": starts, "seconds": done.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("files", nargs="+", help="and any KEY=VALUE for the recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3407, 1, 2])
    options = parser.parse_args()
    overrides = [each for each in options.files if "=" in each]
    print("| Series | Starts | Error, by seed | Last value | Seasonal | Band held | Seconds |")
    print("|---" * 7 + "|")
    for file in (each for each in options.files if each not in overrides):
        runs = [scores_of(options.recipe, file, seed, overrides) for seed in options.seeds]
        cells = [
            Path(file).name,
            runs[0]["starts"],
            ", ".join(f"{run['forecast_error']:.3g}" for run in runs),
            *(f"{runs[0][name]:.3g}" for name in ("last_value_error", "seasonal_error")),
            ", ".join(f"{run['band_coverage']:.0%}" for run in runs),
            f"{fmean(run['seconds'] for run in runs):.0f}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
