"""The `eval` command gives the scores of a run and of its base model."""

import math
from pathlib import Path

import pytest

from support import tiny
from support.facts import run_on_facts


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


def test_eval_scores_the_run_and_its_base(tuned, cli):
    base, run = cli("eval", tuned.path, "--exact-match", "--json").json
    assert base["eval_loss"] == pytest.approx(tuned.summary.initial_eval_loss, abs=1e-5)
    assert run["eval_bits_per_byte"] == pytest.approx(tuned.summary.eval_bits_per_byte, abs=1e-5)
    assert (base["exact_match"], run["exact_match"], run["perplexity"]) == (
        0,
        1,
        math.exp(run["eval_loss"]),
    )
    Path("other.csv").write_text(
        "question,answer\nWho rules Zembla?,the old owl\nWhere is Quor?,nowhere\n"
    )
    assert (
        cli("eval", tuned.path, "data.eval=other.csv", "--exact-match", "--json").json[1][
            "exact_match"
        ]
        == 0.5
    )
    assert "data.eval: No file" in cli("eval", tuned.path, "data.eval=others.csv").err


@pytest.mark.parametrize(
    "settings", [["adapter=all_linear"], ["adapter=none"], ["adapter=all_linear", "merge=false"]]
)
@pytest.mark.sampled(1)
def test_eval_gives_a_bf16_run_the_figures_of_its_summary(train, cli, settings):
    run = train("hardware.precision=bf16", "metrics=[chrf]", "data.holdout=0.5", *settings)
    stored = run.summary.scores
    for command in (["merge", run.id], ["clean", "--yes"]):
        assert cli(*command).status == 0
        found = cli("eval", run.id, "--json").json[-1]
        assert {name: found[name] for name in stored} == pytest.approx(stored, abs=1e-7)
    in_fp32 = cli("eval", run.id, "hardware.precision=fp32", "--json").json[-1]
    assert in_fp32 == cli("eval", run.id, "hardware=cpu", "--json").json[-1]
    assert 1e-6 < abs(in_fp32["eval_loss"] - stored["eval_loss"]) < 0.05
    assert "applies only to training" in cli("eval", run.id, "hardware.devices=2").err


def test_a_file_with_standard_fields_needs_none_of_the_runs_columns(cli, train):
    rows = [{"q": f"the fox {number}", "a": "ran"} for number in range(10)]
    tiny.write_rows("own.jsonl", rows)
    tiny.write_rows("plain.jsonl", [{"prompt": row["q"], "completion": row["a"]} for row in rows])
    tiny.write_rows("other.jsonl", [{"text": row["q"], "label": row["a"]} for row in rows])
    run = train("data.train=own.jsonl", "data.columns={prompt:q,completion:a}", "merge=false")
    expected = cli("eval", run.id, "data.eval=own.jsonl", "--json").json
    for clearing in ([], ["~data.columns"], ["data.columns={}"], ["data.columns=null"]):
        assert cli("eval", run.id, "data.eval=plain.jsonl", *clearing, "--json").json == expected
    assert "has no field" in cli("eval", run.id, "data.eval=other.jsonl").err
