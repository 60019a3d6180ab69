"""Trains a recipe on each series, and forecasts from every held-out start. Prints a table.

    python benchmarks/forecasts.py timeseries_vocab elnino.csv sample:series.csv --seeds 1 2 3

Errors are means over every start and every step of the horizon. Where the run itself scored only
some of the starts, a backtest scores them all, from 4 paths each to save time.

The band's coverage is given twice. "Held out" is on the held-out values, where each forecast's band
is calibrated without its own values. "Later" is a backtest on the last fifth of the series, by a
second run that was trained and calibrated on the first four fifths.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import measure

from runner.config.sources import Source
from runner.runs.folder import Run
from runner.series.reader import read_series


def backtest(run: str, file: str, *flags: str) -> dict:
    (scores,) = json.loads(measure("-m", "runner", "forecast", run, file, *flags, "--json").output)
    assert not scores["values_trained_on"]
    return scores


def later_coverage(settings: list[str], values: list[float], horizon: int) -> float:
    """Returns the share of the last fifth's values in the band of a run that never saw them."""
    known = len(values) * 4 // 5
    settings = [key for key in settings if not key.startswith("data.columns")]
    with tempfile.TemporaryDirectory() as folder:
        early, whole = Path(folder, "early.csv"), Path(folder, "whole.csv")
        for file, part in ((early, values[:known]), (whole, values)):
            file.write_text("\n".join(["values", *map(str, part)]))
        keys = [f"data.train={early}", f"output_dir={folder}/outputs"]
        run = json.loads(measure("-m", "runner", *settings, *keys, "--json").output)["path"]
        horizons = (len(values) - known) // horizon
        return backtest(run, str(whole), f"--backtest={horizons}")["band_coverage"]


def scores_of(recipe: str, file: str, seed: int, overrides: list[str]) -> dict:
    settings = [f"recipe={recipe}", f"seed={seed}", *overrides]
    done = measure("-m", "runner", *settings, f"data.train={file}", "--json")
    summary = json.loads(done.output)
    data, scores = Run(Path(summary["path"])).recipe.data, summary["scores"]
    (series,) = read_series(Source(path=file, columns=data.columns))
    starts = max(1, round(len(series.values) * data.holdout) - data.series.horizon + 1)
    if starts > summary["eval_examples"]:
        scores = backtest(summary["path"], file, f"--backtest={starts}", "--every=1", "--samples=4")
        scores["forecast_error"] = scores["mean_absolute_error"]
    later = later_coverage(settings, series.values, data.series.horizon)
    return scores | {"later_coverage": later, "starts": starts, "seconds": done.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("files", nargs="+", help="and any KEY=VALUE for the recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3407, 1, 2])
    options = parser.parse_args()
    overrides = [each for each in options.files if "=" in each]
    print("| Series | Starts | Error | Last value | Seasonal | Band: held out | Later | Seconds |")
    print("|---" * 8 + "|")
    for file in (each for each in options.files if each not in overrides):
        runs = [scores_of(options.recipe, file, seed, overrides) for seed in options.seeds]
        cells = [
            Path(file).name,
            runs[0]["starts"],
            ", ".join(f"{run['forecast_error']:.3g}" for run in runs),
            *(f"{runs[0][name]:.3g}" for name in ("last_value_error", "seasonal_error")),
            ", ".join(f"{run['band_coverage']:.0%}" for run in runs),
            ", ".join(f"{run['later_coverage']:.0%}" for run in runs),
            f"{fmean(run['seconds'] for run in runs):.0f}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
