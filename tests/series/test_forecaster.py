"""Forecasts: the embeddings of value tokens, the median and its band, scores and the command."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import runner
from runner.model.loader import load_trained
from runner.runs.folder import BAND_CALIBRATION, TRAINED_WINDOWS, Run
from runner.series.codec import SeriesCodec
from runner.series.forecaster import Forecaster

VALUES = 100 + 20 * np.sin(np.arange(200) * np.pi / 3) + np.random.default_rng(0).normal(0, 2, 200)
VALUES = VALUES.round(2)
SMALL = ["data.series={history:12,horizon:6,bins:100}", "tracker=none", "hardware=cpu"]
SMALL += ["model.architecture.hidden_size=32", "model.architecture.intermediate_size=64"]


def write(path, values=VALUES, step=1):
    lines = [f"{2000 + n // 12}-{n % 12 + 1:02},{value}" for n, value in enumerate(values)]
    Path(path).write_text("\n".join(["month,sold", *lines[::step]]))
    return str(path)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    settings = [f"data.train={write(folder / 'a.csv')}", f"output_dir={folder / 'outputs'}"]
    settings += ["train.max_steps=250", "train.learning_rate=1e-2"]
    return runner.run("timeseries_scratch", [*SMALL, *settings])


@pytest.mark.parametrize("kind", ["llama", "untied"])
def test_near_values_start_alike_and_other_rows_stay(here, models, kind):
    settings = [f"model.source={models(kind)}", f"data.train={write('a.csv')}", *SMALL[:3]]
    settings += ["train.max_steps=1", "train.warmup_ratio=1", "metrics=[]"]
    run = runner.run("timeseries_vocab", settings)
    model, base = map(AutoModelForCausalLM.from_pretrained, (run.model_dir, models(kind)))
    ids = AutoTokenizer.from_pretrained(run.model_dir).convert_tokens_to_ids(
        run.recipe.data.series.tokens()
    )
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        rows, old = (getattr(each, layer)().weight.detach() for each in (model, base))
        apart = torch.cdist(rows[ids], rows[ids])
        by_distance = [apart[:-1, :-1].diagonal(lag).mean() for lag in (1, 3, 10, 30)]
        assert by_distance == sorted(by_distance)
        assert by_distance[0] < by_distance[-1] / 3 < apart[-1, :-1].min()
        assert torch.equal(rows[: len(old)], old)


@pytest.mark.parametrize("keys", [["adapter=none"], ["vocab.train=new"], ["vocab.train=all"]])
def test_the_tokens_rate_is_a_share_of_the_others(train, models, keys):
    steps = ["train.max_steps=1", "vocab.tokens=[a]", "vocab.rate_ratio=0.1"]
    run = train(*keys, *steps)
    after, before = map(AutoModelForCausalLM.from_pretrained, (run.model_dir, models("llama")))
    moved = after.lm_head.weight[: before.config.vocab_size] - before.lm_head.weight
    # Adam's first step is as long as the rate.
    assert moved.abs().max().item() == pytest.approx(1e-3, rel=0.01)
    assert run.metrics[1]["learning_rate"] == 1e-2


def probabilities_after(model, tokenizer, codec, tokens):
    ids = tokenizer.convert_tokens_to_ids(codec.tokens[:-1])
    with torch.no_grad():
        logits = model(**tokenizer(" ".join(tokens), return_tensors="pt")).logits[0, -1]
    return logits[ids].double().softmax(-1).numpy()


def test_the_median_and_the_band_are_those_of_plain_transformers(learnt):
    """Two steps ahead, the exact distribution is a sum over every first step."""
    model = AutoModelForCausalLM.from_pretrained(learnt.model_dir)
    tokenizer = AutoTokenizer.from_pretrained(learnt.model_dir)
    codec = SeriesCodec(learnt.recipe.data.series)
    scale = codec.scale(VALUES[-12:])
    tokens = codec.to_tokens(VALUES[-12:], scale)
    first = probabilities_after(model, tokenizer, codec, tokens)
    second = first @ [
        probabilities_after(model, tokenizer, codec, [*tokens, t]) for t in codec.tokens[:-1]
    ]
    bins = [each.cumsum().searchsorted([0.1, 0.5, 0.9]) for each in (first, second)]
    (found,) = Forecaster(load_trained(learnt), codec.settings, 32).forecast([VALUES], 2)
    assert found == pytest.approx(np.array(codec.to_values(bins, scale)), abs=scale.span * 0.021)


def test_a_forecast_does_not_depend_on_its_batch_and_goes_past_the_trained_horizon(learnt):
    loaded, settings = load_trained(learnt), learnt.recipe.data.series
    forecaster = Forecaster(loaded, settings, 4, seed=1)
    together = forecaster.forecast([VALUES[:50], VALUES[:7], 3 * VALUES[:180]], 20)
    alone = forecaster.forecast([VALUES[:180]], 20)[0]
    assert together[2] == pytest.approx(3 * alone)
    assert np.abs(alone[:, 1] - VALUES[180:]).mean() < 5


@pytest.mark.parametrize("kind", ["gpt2", "untied"])
def test_a_forecast_starts_with_the_one_bos_that_its_windows_had(cli, models, kind):
    settings = [f"model.source={models(kind)}", f"data.train={write('a.csv')}", *SMALL[:3]]
    settings += ["train.max_steps=1", "metrics=[]", "adapter=all_linear", "data.max_length=64"]
    run = runner.run("timeseries_vocab", settings)
    trained = cli("preview", f"recipe={run.path}", "--json").json[0]["input_ids"]
    loaded, fed = load_trained(run), []
    loaded.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: fed.extend(inputs[0].flatten().tolist())
    )
    Forecaster(loaded, run.recipe.data.series, 1).forecast([VALUES[:12]], 1)
    assert (len(trained), trained[0]) == (1 + 18 + 1, loaded.tokenizer.bos_token_id)
    assert fed[-13:] == trained[:13]


def test_the_scores_are_those_of_the_commands_forecasts(cli, learnt):
    starts = range(180, 195)
    Path("pasts.jsonl").write_text("\n".join(str(VALUES[:start].tolist()) for start in starts))
    found = cli("forecast", learnt.path, "pasts.jsonl", "--samples=8", "--json").json
    low, median, high = (np.array([each[k] for each in found]) for k in ("low", "forecast", "high"))
    truth = np.array([VALUES[start : start + 6] for start in starts])
    expected = {
        "forecast_error": np.abs(truth - median).mean(),
        "last_value_error": np.abs(truth - VALUES[179:194, None]).mean(),
        "seasonal_error": np.abs(truth - [VALUES[start - 6 : start] for start in starts]).mean(),
    }
    assert 0.7 < ((low <= truth) & (truth <= high)).mean() < 0.9
    assert {name: learnt.summary.scores[name] for name in expected} == pytest.approx(expected)
    assert expected["forecast_error"] < expected["last_value_error"] / 4
    expected["band_coverage"] = learnt.summary.scores["band_coverage"]
    (evaluated,) = cli("eval", learnt.path, "--json").json
    assert {name: evaluated[name] for name in expected} == pytest.approx(expected)
    flags = ["--backtest=15", "--every=1", "--samples=8", "--json"]
    (tested,) = cli("forecast", learnt.path, write("a.csv"), *flags).json
    assert tested["mean_absolute_error"] == pytest.approx(expected["forecast_error"])
    assert tested["band_coverage"] == pytest.approx(expected["band_coverage"])
    assert cli("report", learnt.path, "--out=page.html").status == 0
    assert "seasonal" in Path("page.html").read_text()


def later_values(noise):
    """Returns 100 horizons that the run has not seen. Its own series has a noise of 2."""
    values = 100 + 20 * np.sin(np.arange(612) * np.pi / 3)
    return (values + np.random.default_rng(1).normal(0, noise, 612)).round(2)


@pytest.mark.parametrize("noise", [1, 2, 5])
def test_the_band_holds_four_fifths_of_a_series_that_the_run_has_not_seen(cli, learnt, noise):
    file = write("later.csv", later_values(noise))
    (tested,) = cli("forecast", learnt.path, file, "--backtest=90", "--samples=8", "--json").json
    assert 0.7 <= tested["band_coverage"] <= 0.9


def test_the_band_is_equally_wide_for_any_number_of_samples(cli, learnt):
    widths = []
    for flags in (["--samples=2"], ["--samples=8"], ["--samples=64", "--seed=3"]):
        (result,) = cli("forecast", learnt.path, write("a.csv"), *flags, "--json").json
        widths.append(np.mean(result["high"]) - np.mean(result["low"]))
    assert widths == pytest.approx([widths[1]] * 3, rel=0.05)


def test_a_backtest_scores_the_bands_that_were_forecast_at_the_time(cli, learnt):
    values, starts = later_values(5), range(552, 612, 6)
    Path("pasts.jsonl").write_text("\n".join(str(values[:start].tolist()) for start in starts))
    found = cli("forecast", learnt.path, "pasts.jsonl", "--json").json
    low, high = (np.ravel([each[end] for each in found]) for end in ("low", "high"))
    (tested,) = cli("forecast", learnt.path, write("b.csv", values), "--backtest=10", "--json").json
    assert tested["band_coverage"] == np.mean((low <= values[552:]) & (values[552:] <= high))


def test_eval_scores_the_runs_band_on_other_values(cli, learnt):
    def coverage(noise):
        keys = [f"data.eval={write(f'{noise}.csv', later_values(noise))}", "data.series.stride=6"]
        return cli("eval", learnt.path, *keys, "--json").json[0]["band_coverage"]

    assert coverage(8) < 0.7 <= coverage(2) <= 0.9


@pytest.mark.parametrize("content", [None, "[1", '{"horizon": 6, "distances": [[1, -1]]}'])
def test_a_run_without_a_calibration_gets_one_with_its_first_forecast(cli, learnt, content):
    run = shutil.copytree(learnt.path, Path("outputs", "a", learnt.path.name))
    (expected,) = cli("forecast", run, write("a.csv"), "--json").json
    (run / BAND_CALIBRATION).unlink()
    if content:
        (run / BAND_CALIBRATION).write_text(content)
    first, second = (cli("forecast", run, "a.csv", "--json") for _ in range(2))
    assert ("Calibrating" in first.err, "Calibrating" in second.err) == (True, False)
    assert first.json == second.json
    assert first.json[0]["high"] == pytest.approx(expected["high"])


def test_a_band_that_cannot_be_calibrated_is_said_to_be_so(cli):
    settings = [*SMALL, f"data.train={write('a.csv')}", "train.max_steps=1", "metrics=[]"]
    whole = runner.run("timeseries_scratch", [*settings, "data.holdout=0"])
    changed = runner.run("timeseries_scratch", settings)
    write("a.csv", VALUES[1:])
    answer = cli("forecast", whole.path, "a.csv", "--samples=1")
    assert "held no values out" in answer.err
    assert "not calibrated" in answer.err
    # The end of the changed file still has values that this run was not trained on.
    answer = cli("forecast", changed.path, "a.csv", "--samples=1")
    assert "has changed" in answer.err
    assert (answer.status, "not calibrated" in answer.err) == (0, False)


def test_overlapping_windows_count_as_one_observation(learnt):
    stored, summary = learnt.row_scores, learnt.summary
    assert stored.groups_of("forecast_error") == stored.groups_of("eval_loss") == [0] * 15
    assert not summary.intervals
    assert summary.no_interval_because["eval_loss"] == "the rows form only 1 independent group"


@pytest.mark.parametrize("stored", [True, False])
def test_a_backtest_counts_the_values_that_were_trained_on(cli, learnt, stored):
    run = shutil.copytree(learnt.path, Path("outputs", "a", learnt.path.name))
    if not stored:
        (run / TRAINED_WINDOWS).unlink()

    def backtest(horizons, file):
        answer = cli("forecast", run, file, f"--backtest={horizons}", "--samples=1", "--json")
        return answer.json[0]["values_trained_on"], "was trained on" in answer.err

    assert backtest(3, write("same.csv")) == (0, False)
    assert backtest(4, write("turned.csv", step=-1)) == (4, True)
    assert backtest(2, write("earlier.csv", VALUES[30:90])) == (12, True)
    assert backtest(5, write("other.csv", VALUES[::-1])) == (0, False)
    assert "room for 31" in cli("forecast", run, "same.csv", "--backtest=32").err


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((1, 3, 2), []),
        ((2.5, 3, 2), ["the last season did better, with 2."]),
        ((4, 3, 3), ["the last value did better, with 3."]),
        ((), []),
    ],
)
def test_a_forecast_warns_of_the_runs_weak_scores(cli, learnt, scores, expected):
    run = Run(shutil.copytree(learnt.path, Path("outputs", "a", learnt.path.name)))
    names = ["forecast_error", "last_value_error", "seasonal_error"]
    summary = run.summary
    summary.scores = dict(zip(names, scores, strict=False))
    run.save_summary(summary)
    err = cli("forecast", run.path, write("a.csv"), "--samples=1").err
    warnings = [line for line in err.splitlines() if "held-out values" in line]
    assert all(part in line for part, line in zip(expected, warnings, strict=True))


def test_dates_and_names_reach_the_screen_the_file_and_the_plot(cli, learnt):
    lines = Path(write("a.csv")).read_text().splitlines()[1:]
    names = ["=1+1", "$a^$"]
    many = [f"{name},{line}" for line in lines for name in names]
    Path("many.csv").write_text("\n".join(["shop,month,sold", *many]))
    one = cli("forecast", learnt.path, "a.csv")
    medians = list(map(float, one.out.split()))
    assert one.err.splitlines()[-1].split()[:3] == ["2017-02", "6", f"{medians[-1]:.6g}"]
    flags = ["--names=shop", "--out=out.csv", "--plot=plot.svg"]
    assert cli("forecast", learnt.path, "many.csv", *flags).status == 0
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["series"], row["date"]) for row in rows[::6]] == [
        ("'=1+1", "2016-09"),
        ("$a^$", "2016-09"),
    ]
    assert [float(row["forecast"]) for row in rows] == pytest.approx(medians * 2, rel=1e-5)
    assert all(float(row["low"]) < float(row["forecast"]) < float(row["high"]) for row in rows)
    assert "$a^$" in Path("plot.svg").read_text()
    for flags, cause in ((["many.csv"], "--names=shop"), (["a.csv", "--out=a.csv"], "input file")):
        refused = cli("forecast", learnt.path, *flags)
        assert (refused.status, cause in refused.err) == (2, True)


@pytest.mark.slow
def test_a_sweep_and_the_best_weights_go_by_the_error(cli):
    settings = ["recipe=timeseries_scratch", f"data.train={write('a.csv')}", *SMALL]
    settings += ["train.max_steps=40", "train.eval_every=20", "sweep.metric=forecast_error"]
    found = cli("-m", *settings, "train.learning_rate=1e-6,5e-3", "sweep.workers=1", "--json").json
    winner, other = (run["forecast_error"] for run in found)
    assert winner < other
    best = runner.run(None, [*settings, "train.keep_best=true", "train.best_by=forecast_error"])
    seen = [row["forecast_error"] for row in best.metrics if "forecast_error" in row]
    assert (len(seen), best.summary.scores["forecast_error"]) == (3, pytest.approx(min(seen)))


def test_what_cannot_be_scored_is_reported_before_training(cli, basics):
    settings = ["recipe=timeseries_scratch", *SMALL, "train.max_steps=1"]
    whole = cli(*settings, "seed=1", f"data.train={write('a.csv')}", "data.holdout=0")
    assert (whole.status, "forecast_error is not scored" in whole.err) == (0, True)
    for arguments, cause in (
        (
            [*settings, f"data.train={write('b.csv', VALUES[:17])}"],
            "17 values, and a window needs 18",
        ),
        (
            [*settings, "data.train=a.csv", "data.holdout=0", "sweep.metric=forecast_error"],
            "held out",
        ),
        ([*basics, "metrics=[forecast_error]"], "is for numeric series"),
        ([*basics, "vocab.init=values"], "vocab.init"),
    ):
        refused = cli(*arguments)
        assert (refused.status, cause in refused.err) == (2, True), refused.err


def test_a_file_with_the_newest_row_first_trains_like_one_in_time_order(cli):
    def train_on(file):
        return runner.run("timeseries_scratch", [*SMALL, f"data.train={file}", "train.max_steps=1"])

    plain, turned = train_on(write("a.csv")), train_on(write("b.csv", step=-1))
    assert plain.summary.scores == turned.summary.scores
