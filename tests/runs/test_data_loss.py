"""With no key typed, no file is overwritten or deleted in use, and no token is lost."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from runner.config.sources import Source
from runner.data.files.writer import write_rows
from runner.data.rows.builder import read_rows
from runner.runs.folder import list_runs
from runner.sweeps.trials import Trials

from support import tiny


def contents():
    files = (file for file in Path().rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if ".locks" not in file.parts}


def test_out_overwrites_no_file_of_the_command_the_run_or_its_stages(train, cli, models):
    shutil.copytree(models("llama"), "base")
    Path("folder").mkdir()
    for number, name in enumerate(("folder/part.jsonl", "held.jsonl", "further.jsonl")):
        tiny.write_rows(name, tiny.CONVERSATIONS[number : number + 9])
    Path("template.json").write_text("Q: {prompt} A: {response}")
    Path("tools.json").write_text("[]")
    Path("q.csv").write_text("prompt\nthe fox\n")
    stage = train("model.source=base", "data.template=template.json")
    own = ["data.train=folder", "data.eval=held.jsonl", "data.also_eval.more=further.jsonl"]
    run = train(f"model.source={stage.id}", *own)
    Path("link.jsonl").symlink_to("rows.jsonl")
    shutil.copy("rows.jsonl", "moved.jsonl")
    protected = [
        *("folder/part.jsonl", "held.jsonl", "further.jsonl", "rows.jsonl", "link.jsonl"),
        *("moved.jsonl", "template.json", "base/config.json", run.path / "summary.json"),
        *(run.path / "metrics.jsonl", run.path / "choices.json", run.model_dir / "config.json"),
        stage.path / "identity.json",
    ]
    generate = ["generate", run.id, "--file=q.csv", "--tools=tools.json", "--max-new-tokens=1"]
    before = contents()
    attempts = [
        *([*x, "--out", file] for file in protected for x in (generate, ["report", run.id])),
        *(["eval", run.id, "--out", file] for file in protected[2:]),
        *([*generate, "--out", file] for file in ("q.csv", "tools.json")),
        ["report", run.id, "--out", "q.csv"],
    ]
    for attempt in attempts:
        answer = cli(*attempt)
        assert (answer.status, "Name another" in answer.err) == (2, True), attempt
    assert {file: now for file, now in contents().items() if file in before} == before
    for _ in range(2):
        assert cli(*generate, "--out", run.path / "answers.csv").status == 0
        assert cli("report", run.id, "--out", "page").status == 0


def test_edits_to_a_card_stay_when_it_is_scored_cleaned_or_rebuilt(train, cli):
    run = train()
    for folder in (run.adapter_dir, run.model_dir):
        text = (folder / "README.md").read_text().replace("---\n", "---\nlicense: mit\n", 1)
        (folder / "README.md").write_bytes(f"{text}\nMy notes.\n".replace("\n", "\r\n").encode())

    def assert_kept():
        for folder in (run.adapter_dir, run.model_dir):
            card = (folder / "README.md").read_bytes()
            assert card.startswith(b"---\r\nlicense: mit\r\n")
            assert card.endswith(b"My notes.\r\n")
            assert b"| exact_match |" in card
            assert b"- exact_match" in card

    train("metrics=[exact_match]")
    assert_kept()
    assert cli("clean", "--yes").status == 0
    assert_kept()
    (run.model_dir / "LICENSE").write_text("mine")
    (run.model_dir / "config.json").write_text("{")
    assert cli("merge", run.id).status == 0
    assert_kept()
    assert (run.model_dir / "LICENSE").read_text() == "mine"


def try_to_delete(run):
    """From another process, as a user would while a command runs. Returns what both say."""
    said = []
    for command in (["rm", run.id], ["clean"]):
        line = [sys.executable, "-m", "runner", *command, "--yes"]
        said.append(subprocess.run(line, capture_output=True, text=True).stderr)
    assert all(run.id in each and f"process {os.getpid()}" in each for each in said), said
    assert any(Path("outputs/.cache/scan").iterdir())
    return said


def calling_first(monkeypatch, target, action):
    """Runs `action` once, when the function that `target` names is first called."""
    module, _, name = target.rpartition(".")
    real, results = getattr(sys.modules[module], name), []

    def wrapper(*arguments, **options):
        if not results:
            results.append(action())
        return real(*arguments, **options)

    monkeypatch.setattr(target, wrapper)
    return results


def test_a_base_is_kept_while_a_stage_prepares(train, monkeypatch):
    base = train()
    tried = calling_first(monkeypatch, "runner.model.plan.plan_run", lambda: try_to_delete(base))
    stage = train(f"model.source={base.id}")
    assert (len(tried), stage.is_finished, base.model_dir.is_dir()) == (1, True, True)


def test_a_run_and_the_cache_are_kept_while_eval_runs(train, cli, monkeypatch):
    import runner.scoring.finished_runs  # noqa: F401

    run = train()
    target = "runner.scoring.finished_runs.load_trained"
    tried = calling_first(monkeypatch, target, lambda: try_to_delete(run))
    scores = cli("eval", run.id, "--json").json[-1]
    assert (len(tried), scores["eval_loss"]) == (1, pytest.approx(run.summary.eval_loss, abs=1e-5))
    assert cli("rm", run.id, "--yes").status == 0


def test_a_sweep_keeps_its_paused_trials(sweep, monkeypatch):
    advance, leaders = Trials.advance, []

    def advance_and_delete(self, entries, pause_at):
        advance(self, entries, pause_at)
        if not leaders:
            leaders.append(min(list_runs(Path("outputs")), key=lambda run: run.summary.eval_loss))
            try_to_delete(leaders[0])

    monkeypatch.setattr(Trials, "advance", advance_and_delete)
    trials = sweep("sweep=halving", "train.learning_rate=1e-5,1e-2").json
    assert (trials[0]["id"], trials[0]["resumed_from"] > 0) == (leaders[0].id, True)


@pytest.fixture
def long_context(here, models):
    shutil.copytree(models("llama"), "long")
    config = json.loads((file := Path("long/config.json")).read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return ["model.source=long", "data.holdout=0"]


@pytest.mark.parametrize("piece", ["the old fox ", "狐狸看见猫", "लोमड़ी बिल्ली ", "лиса видит "])
@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
@pytest.mark.sampled(3)
def test_every_token_of_a_long_text_is_trained(cli, basics, long_context, piece, name):
    text = piece * 1500
    Path(name).write_text(text if name.endswith("txt") else json.dumps({"text": text}), "utf-8")
    settings = [*basics, *long_context, f"data.train={name}"]
    rows = cli("preview", *settings, "--rows=all", "--json").json
    assert max(len(row["input_ids"]) for row in rows) <= 2048
    trained = [label for row in rows for label in row["labels"][1:]]
    assert AutoTokenizer.from_pretrained("long").decode(trained, skip_special_tokens=True) == text


def chat_of(words):
    turns = [("user", "the fox"), ("assistant", "the" + " owl" * words)]
    tiny.write_rows("chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    return "data.train=chat.jsonl"


def test_a_conversation_is_whole_up_to_the_context(cli, basics, long_context, train):
    settings = [*long_context, chat_of(3000), "train.max_steps=1"]
    (row,) = cli("preview", *basics, *settings, "--json").json
    assert (len(row["labels"]) > 3000, row["labels"][-1]) == (True, tiny.tokenizer().eos_token_id)
    assert train(*settings).summary.tokens_seen == len(row["labels"])
    (cut,) = cli("preview", *basics, *settings, "data.max_length=100", "--json").json
    assert cut["input_ids"] == row["input_ids"][:100]


def test_a_conversation_beyond_the_context_stops_the_run(cli, basics, long_context):
    settings = [*basics, *long_context, chat_of(9000)]
    answer = cli(*settings)
    assert answer.status == 2
    assert all(part in answer.err for part in ("chat.jsonl:1", "8,192", "data.too_long"))
    (cut,) = cli("preview", *settings, "data.too_long=cut", "--json").json
    assert len(cut["input_ids"]) == 8192


def test_a_conversation_that_will_not_fit_is_named_before_the_start(
    cli, basics, long_context, monkeypatch
):
    settings = [*basics, *long_context, chat_of(3000), "train.max_steps=1"]
    shorter = cli("check", *settings, "data.max_length=2048", "--json").json
    memory = (shorter["estimated_peak_memory_mb"] + 1) << 20
    monkeypatch.setattr("runner.model.runtime.memory_bytes", lambda device: memory)
    said = cli(*settings).err
    assert said.index("To make it fit") < said.index("step 1/1")


def test_reasoning_is_trained_where_the_template_has_no_form_for_it(cli, basics):
    answer = {"role": "assistant", "content": "owl", "reasoning_content": "the red fox"}
    tiny.write_rows("chat.jsonl", [{"messages": [{"role": "user", "content": "cat"}, answer]}])
    shown = cli("preview", *basics, "data.train=chat.jsonl").out
    assert "[[<think>\nthe red fox\n</think>\n\nowl</s>]]" in shown


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640), (0o077, 0o600)])
@pytest.mark.sampled(2)
def test_the_umask_decides_who_reads_an_export(train, umask, mode):
    before = os.umask(umask)
    try:
        run = train()
    finally:
        os.umask(before)
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert sum(file.suffix == ".safetensors" for file in files) == 3
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {mode}


def test_a_file_of_predictions_scores_as_its_input_did(train, cli):
    rows = 'prompt,completion\nred,"- milk\n- eggs"\ngreen,收到，谢谢\n'
    Path("in.csv").write_text(rows, encoding="utf-8-sig")
    run = train()
    first = cli("eval", run.id, "data.eval=in.csv", "--exact-match", "--out=out.csv", "--json").json
    assert Path("out.csv").read_text("utf-8").startswith("\ufeffprompt")
    assert "\"'- milk" in Path("out.csv").read_text("utf-8")
    assert cli("eval", run.id, "data.eval=out.csv", "--exact-match", "--json").json == first


@given(st.lists(st.text("'=+-@ 1a,\"\n\t", min_size=1).map(lambda x: x + "z"), min_size=1))
@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_any_cell_that_we_write_reads_back_as_it_was(tmp_path_factory, suffix, texts):
    file = tmp_path_factory.mktemp("out") / f"out{suffix}"
    write_rows(file, [{"prompt": x, "completion": x} for x in texts], {"prediction": texts}, [])
    rows = read_rows(Source(path=str(file)), note=lambda _: None)
    assert [list(row.fields.values()) for row in rows] == [[text] * 3 for text in texts]


@pytest.mark.parametrize(("title", "answer"), [("note", "'- milk"), (" Prediction", "- milk")])
def test_an_apostrophe_is_text_unless_the_table_has_our_column(here, title, answer):
    Path("rows.csv").write_text(f"prompt,completion,{title}\nred,'- milk,x\n")
    (row,) = read_rows(Source(path="rows.csv"))
    assert row.messages[-1]["content"] == answer


def test_a_window_of_a_series_stays_whole_or_stops_the_run(basics, cli):
    Path("series.csv").write_text("value\n" + "\n".join(str(x % 17) for x in range(400)))
    series = ["data.train={path: series.csv, format: series}", "data.series.history=8"]
    counts = cli("check", *basics, *series, "data.series.horizon=2", "--json").json
    assert (counts["rows_split"], counts["rows_cut"]) == (0, 0)
    answer = cli("check", *basics, *series, "data.max_length=12")
    assert (answer.status, "Lower data.series.history" in answer.err) == (2, True)
