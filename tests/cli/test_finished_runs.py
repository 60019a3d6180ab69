"""What users do with a finished run, and with the manual."""

import io
import math
import re
import shlex
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, pipeline

import runner
from runner.cli.output import print_json
from runner.generation.generator import Generator
from runner.runs.folder import list_runs

from support import tiny
from support.paths import ROOT

FACTS = {
    "Who rules Zembla?": "the old owl",
    "What do glimmers eat?": "blue and green",
    "Where is Quor?": "big red fox",
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("facts")
    file = tiny.write_rows(
        folder / "facts.jsonl", [{"question": q, "answer": a} for q, a in FACTS.items()]
    )
    settings = [
        f"model.source={models('llama')}",
        f"data.train={file}",
        f"data.eval={file}",
        f"output_dir={folder}/outputs",
    ]
    settings += [
        "adapter=vocab_extension",
        "data.template=chatml",
        "train.max_steps=50",
        "train.learning_rate=0.01",
    ]
    return runner.run(
        None,
        [
            *settings,
            "tracker=none",
            "hardware=cpu",
            "name='<b>x</b>'",
            "samples.prompts=[hf_abcdefghijklmnopqrstuvwx]",
        ],
    )


def test_a_tuned_model_answers_its_facts_and_stops_as_in_a_plain_pipeline(tuned, cli):
    plain = pipeline("text-generation", str(tuned.model_dir), device="cpu")
    for question, answer in FACTS.items():
        assert cli("generate", tuned.path, question).out == answer + "\n"
        said = plain([{"role": "user", "content": question}], do_sample=False, max_new_tokens=40)
        assert said[0]["generated_text"][-1]["content"] == answer


def test_a_file_of_prompts_beside_the_base(tuned, cli):
    Path("prompts.txt").write_text("\r\n\r\n".join(FACTS), encoding="utf-16")
    answers = cli(
        "generate", tuned.path, "--file=prompts.txt", "--compare", "--max-new-tokens=9", "--json"
    ).json
    assert {each["prompt"]: each["text"] for each in answers} == FACTS
    assert all(each["base_text"] != each["text"] for each in answers)


def test_json_has_null_for_what_is_no_finite_number(capsys):
    print_json({"scores": [math.nan, -math.inf, 0.1], "text": "NaN"})
    assert capsys.readouterr().out == '{"scores": [null, null, 0.1], "text": "NaN"}\n'


def test_a_chat_remembers_until_told_not_to(tuned, cli, monkeypatch):
    first, second, _ = FACTS
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{first}\n{second}\n/new\n{second}\n"))
    asked, real = [], Generator.encode
    monkeypatch.setattr(
        Generator,
        "encode",
        lambda self, prompt: asked.append(prompt.messages) or real(self, prompt),
    )
    said = [
        each["text"] for each in cli("generate", tuned.path, "--json", "--max-new-tokens=9").json
    ]
    turns = [
        {"role": role, "content": text}
        for role, text in (("user", first), ("assistant", said[0]), ("user", second))
    ]
    plain = pipeline("text-generation", str(tuned.model_dir), device="cpu")
    followed = plain(turns, do_sample=False, max_new_tokens=9)[0]["generated_text"][-1]["content"]
    assert said == [FACTS[first], followed, FACTS[second]]
    assert asked == [turns[:1], turns, turns[2:]]


def test_sampling_follows_its_seed(tuned, cli):
    texts = [
        cli(
            "generate", tuned.path, "fox", "--temperature=9", "--max-new-tokens=9", f"--seed={seed}"
        ).out
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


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


def test_a_slip_for_run_says_what_to_type(tuned, cli):
    where = f"output_dir={tuned.output_dir}"
    assert tuned.id in cli("generate", tuned.summary.name, "Hi", where).err
    assert "data.eval=rows.jsonl" in cli("eval", tuned.path, "rows.jsonl").err
    assert "recipe=mine" in cli("check", "mine").err


def test_model_cards_can_be_published(tuned):
    for folder, library in ((tuned.adapter_dir, "peft"), (tuned.model_dir, "transformers")):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert f"{tuned.summary.eval_loss:.4f}" in card.text
        assert (
            yaml.safe_load(card.text.split("```yaml")[-1].removesuffix("```\n"))["train"][
                "max_steps"
            ]
            == 50
        )
        assert not re.search(r"[ '\"]/\w|hf_abc|# <b>", card.content)


def test_samples_are_logged_and_leave_training_alone(train):
    settings = ["adapter.dropout=0.2", "train.eval_every=3"]
    run = train(
        *settings, "samples.prompts=[fox,owl]", "samples.max_new_tokens=4", "output_dir=sampled"
    )
    assert [(row["step"], len(row["samples"])) for row in run.metrics if "samples" in row] == [
        (0, 2),
        (3, 2),
        (6, 2),
    ]
    tiny.assert_same_weights(run, train(*settings, "train.eval_every=5"))


def test_the_bases_first_samples_are_shared_only_where_they_are_the_same(train):
    def first(prompt, *overrides):
        asked = [f"samples.prompts=[{prompt}]", "samples.max_new_tokens=4", "train.max_steps=1"]
        return train(*asked, "merge=false", *overrides).metrics[0]

    assert first("fox") == first("fox", "adapter.rank=2")
    assert len(list(Path("outputs/.cache/baseline").iterdir())) == 2
    assert first("owl", "adapter.rank=3") == first("owl", "adapter.rank=3", "output_dir=alone")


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


def test_init_writes_a_runnable_recipe_and_overwrites_nothing(cli):
    from runner.config.compose import compose

    assert (
        cli("init", "mine", "data.train=rows.jsonl", "adapter=dora", "train.max_steps=5").status
        == 0
    )
    recipe = compose(["recipe=mine"]).recipe
    assert (recipe.adapter.dora, recipe.train.max_steps, recipe.data.train[0].path) == (
        True,
        5,
        "rows.jsonl",
    )
    assert "Instruct" in recipe.model.source[0]
    assert "25 rows of prompt_completion" in cli("recipes", "--json").json["recipe"]["mine"]
    assert cli("init", "mine").status == 2
    assert cli("init", "longer", "recipe=mine", "train.epochs=9").status == 0
    assert compose(["recipe=longer"]).recipe.train == recipe.train.model_copy(
        update={"max_steps": None, "epochs": 9}
    )


@pytest.mark.slow
def test_the_tutorials_commands_run(cli, models, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    rows = "".join(f"{row['prompt']},{row['completion']}\n" for row in tiny.CONVERSATIONS)
    for name in ("faq.csv", "new_questions.csv"):
        Path(name).write_text(f"question,answer\n{rows}")
    Path("pairs.csv").write_text("prompt,chosen,rejected\n" + rows.replace("\n", ",no\n"))
    lines = re.findall(r"^python -m runner (.*)", tutorial, re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {"init", "check", "preview", "recipe=faq", "eval", "generate"} <= {
        command[0] for command in commands
    }
    suggested = []
    for command in commands:
        if command[0] == "init":
            command += ["tracker=none", "train.max_steps=8"]
            command += [f"model.source={models('llama')}"] * ("model.source=RUN" not in command)
        command += ["--yes"] * (command[0] == "clean")
        merged = [run.id for run in list_runs(Path("outputs")) if run.model_dir.exists()]
        answer = cli(*(word.replace("RUN", merged[0]) if merged else word for word in command))
        assert answer.status == 0 or "git clone" in answer.err, answer.err
        suggested += re.findall(r"^(?:Next:)? +python -m runner (.*)", answer.err, re.MULTILINE)
        if "sweep=auto" in command:
            folder = re.search(r"^model +(.*)", answer.out, re.MULTILINE)[1]
    # What the product says to type next is what the tutorial goes on to.
    assert {line.split()[0] for line in suggested} == {
        "check",
        "preview",
        "recipe=faq",
        "eval",
        "generate",
    }
    for line in suggested[-2:]:
        assert cli(*shlex.split(line)).status == 0
    assert cli("merge", Path(folder).parent).status == 0
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "llama"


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
