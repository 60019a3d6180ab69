"""The `forecast` command, from training on a series to its backtest and plot."""

from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_series_is_learnt_and_forecast_on_its_own_scale(cli, models):
    cycle = [100, 110, 130, 120]
    Path("series.csv").write_text(
        "day,sales\n" + "".join(f"d{n},{cycle[n % 4] if n != 9 else ''}\n" for n in range(120))
    )
    window = "data.series={history:8,horizon:4,stride:1,bins:200}"
    settings = [
        f"model.source={models('untied')}",
        "data.train=series.csv",
        window,
        "hardware=cpu",
        "tracker=none",
    ]
    run = cli(
        "recipe=timeseries_vocab",
        *settings,
        "train.max_steps=200",
        "train.learning_rate=0.004",
        "vocab.rate_ratio=1",  # a random base's rows are too small for a sure answer, and must grow
        "--json",
    ).json
    assert {
        len(row["input_ids"]) for row in cli("preview", f"recipe={run['path']}", "--json").json
    } == {1 + 12 + 1}
    assert [
        float(line) for line in cli("forecast", run["id"], "series.csv").out.split()
    ] == pytest.approx(cycle, abs=0.4)
    (scored,) = cli(
        "forecast", run["id"], "series.csv", "--backtest=2", "--plot=plot.png", "--json"
    ).json
    assert (scored["mean_absolute_error"] < 0.4, scored["last_value_error"]) == (True, 10)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
