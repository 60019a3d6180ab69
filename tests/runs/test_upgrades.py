"""What earlier releases stored keeps its id, opens whole, and is never restarted unasked."""

import csv
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.config.compose import compose
from runner.runs.folder import list_runs, open_run

from support import tiny
from support.paths import FIXTURES

SCORED, REFINED, IDLE, CHATS = "r5b2b7f7f9b3e", "rde3413ec66e9", "ree6e2f9926b9", "r234c858d21bb"
UNBROKEN = json.loads((FIXTURES / "revision_1/unbroken/results.json").read_text())


@pytest.fixture
def project(here):
    shutil.copytree(FIXTURES / "revision_1", here, dirs_exist_ok=True)
    return here


def stored_ids():
    return {run.id for run in list_runs(Path("outputs"))}


def offered(answer):
    """The two commands of the message, without `python -m runner`."""
    assert answer.status == 2, answer.err
    lines = [line for line in answer.err.splitlines() if line.startswith("  python -m runner ")]
    to_continue, to_start_anew = (shlex.split(line)[3:] for line in lines)
    return to_continue, to_start_anew


def assert_weights_of(name, run):
    """Another CPU may round otherwise than the one that made the fixture."""
    expected = load_file(f"unbroken/{name}.safetensors")
    torch.testing.assert_close(tiny.weights(run), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run_id", [SCORED, REFINED, IDLE])
def test_a_finished_run_opens_in_every_command(project, cli, run_id):
    run = open_run(run_id)
    stored = run.summary.scores
    found = cli("eval", run_id, "--json")
    assert "held out" not in found.err
    assert {name: found.json[-1][name] for name in stored} == pytest.approx(stored, abs=1e-5)
    for command in (["generate", run_id, "the"], ["report", run_id], ["diff", run_id, SCORED]):
        assert cli(*command).status == 0
    if run_id == REFINED:
        shutil.rmtree(run.model_dir)
    assert cli("merge", run_id, "--json").json["id"] == run_id
    before = stored_ids()
    assert cli(f"recipe={run.path}", "--json").json["scores"] == stored
    assert stored_ids() == before


def test_an_interrupted_run_ends_under_its_id_with_the_weights_of_its_release(project, cli):
    run = open_run(CHATS)
    data = run.recipe.data
    assert (data.too_long, data.max_length, data.reasoning) == ("cut", 2048, "auto")
    summary = cli(f"recipe={run.path}", "--json").json
    assert (summary["id"], summary["resumed_from"], summary["data"]["rows_cut"]) == (CHATS, 3, 4)
    assert tiny.losses(run) == pytest.approx(UNBROKEN["chats"]["losses"], abs=1e-4)
    assert_weights_of("chats", run)
    assert cli(f"recipe={run.path}", "--json").json == summary
    assert cli("eval", CHATS, "--json").json[-1]["eval_loss"] == pytest.approx(summary["eval_loss"])


def test_the_recipe_file_of_an_unfinished_run_asks_what_to_do(project, cli):
    before = stored_ids()
    to_continue, to_start_anew = offered(answer := cli("recipe=chats", "--json"))
    assert CHATS in answer.err
    assert stored_ids() == before

    anew = cli(*to_start_anew).json
    assert (anew["id"] in before, anew["data"]["rows_cut"]) == (False, 0)
    assert open_run(CHATS).summary.status == "interrupted"
    assert cli("recipe=chats", "--json").json == anew
    continued = cli(*to_continue).json
    assert (continued["id"], continued["resumed_from"]) == (CHATS, 3)
    assert_weights_of("chats", open_run(CHATS))


def test_a_run_of_which_only_backups_are_left_is_not_restarted_unasked(project, cli):
    run = open_run(CHATS)
    Path("backups", CHATS).mkdir(parents=True)
    shutil.make_archive(
        f"backups/{CHATS}/checkpoint-3", "gztar", run.path / "checkpoints", "checkpoint-3"
    )
    shutil.rmtree("outputs")
    to_continue, to_start_anew = offered(cli("recipe=chats", "backup.dir=backups", "--json"))
    continued = cli(*to_continue).json
    assert (continued["id"], continued["resumed_from"]) == (CHATS, 3)
    assert_weights_of("chats", open_run(CHATS))

    anew = cli(*to_start_anew).json["id"]
    shutil.rmtree("outputs")
    restored = cli("recipe=chats", "backup.dir=backups", "--json").json
    assert (restored["id"], restored["resumed_from"]) == (anew, 6)


def test_a_recipe_file_that_was_finished_gets_a_new_run_and_names_the_old(project, cli):
    old = open_run(SCORED)
    stored = (old.path / "summary.json").read_bytes()
    answer = cli("recipe=scored", "--json")
    assert answer.json["id"] != SCORED
    assert sum(SCORED in line for line in answer.err.splitlines()) == 1
    assert (old.path / "summary.json").read_bytes() == stored
    found = cli("diff", SCORED, answer.json["id"], "--json").json
    assert found["settings"]["training_revision"] == [1, 3]
    assert found["scores"]["eval_loss"]["p_value"] is not None


def test_a_paused_sweep_on_a_stage_is_continued_and_not_restarted_unasked(project, cli):
    before = stored_ids()
    to_continue, _ = offered(cli("recipe=search", "--json"))
    assert stored_ids() == before

    trials = cli(*to_continue).json
    assert [[each["id"], each["steps"]] for each in trials] == UNBROKEN["search"]["trials"]
    assert stored_ids() == before
    assert_weights_of("search", open_run(trials[0]["id"]))
    best = Path("outputs/sweeps", UNBROKEN["search"]["folder"], "best.yaml")
    assert cli(f"recipe={best}", "--json").json["id"] == trials[0]["id"]
    # Its paused trials are now those of a sweep that came to its end.
    again = cli("recipe=search", "--json")
    assert (before & {each["id"] for each in again.json}, trials[0]["id"] in again.err) == (
        set(),
        True,
    )


@pytest.mark.slow
def test_a_paused_sweep_can_be_started_anew_and_then_goes_on_unasked(project, cli):
    before = stored_ids()
    _, to_start_anew = offered(cli("recipe=search", "--json"))
    trials = cli(*to_start_anew).json
    assert not before & {each["id"] for each in trials}
    assert [each["id"] for each in cli("recipe=search", "--json").json] == [
        each["id"] for each in trials
    ]


@pytest.mark.slow
def test_a_continued_sweep_trains_its_missing_trials_on_the_same_rows(project, cli):
    (unstarted,) = Path("outputs/search").glob("*-lr0.001-*")
    shutil.rmtree(unstarted)
    to_continue, _ = offered(cli("recipe=search", "--json"))
    trials = cli(*to_continue).json
    assert trials[0]["id"] == UNBROKEN["search"]["trials"][0][0]
    assert [each["data"] for each in trials] == [trials[0]["data"]] * 4


def test_a_changed_key_or_fresh_gives_a_new_run_on_the_old_rows(project, cli):
    old = open_run(CHATS)
    for change in ("seed=1", "--fresh"):
        new = cli(f"recipe={old.path}", change, "--json").json
        assert (new["id"] == CHATS, new["data"]["rows_cut"]) == (False, 4)
        assert open_run(new["id"]).identity["training_revision"] == 3
    assert old.summary.status == "interrupted"


def test_a_run_whose_rows_cannot_be_made_again_is_not_resumed(project, cli):
    run = open_run(CHATS)
    summary = json.loads((file := run.path / "summary.json").read_text())
    file.write_text(json.dumps(summary | {"trained_tokens": summary["trained_tokens"] + 1}))
    answer = cli(f"recipe={run.path}")
    remedy = f"train.init_from={run.path}/checkpoints/checkpoint-3"
    assert (answer.status, remedy in answer.err, run.summary.steps) == (2, True, 3)
    assert cli(f"recipe={run.path}", remedy, "--json").json["status"] == "finished"


def test_a_run_whose_data_is_no_longer_the_same_is_not_restarted_unasked(project, cli):
    Path("chats.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(True)[1:]))
    before, answer = stored_ids(), cli(f"recipe={open_run(CHATS).path}")
    assert (answer.status, "train.init_from=" in answer.err, stored_ids()) == (2, True, before)


def test_an_argument_that_did_nothing_is_dropped_from_a_stored_recipe(project):
    run = open_run(IDLE)
    assert "torch_empty_cache_steps" in (run.path / "recipe.yaml").read_text()
    assert run.recipe.train.args == compose([f"recipe={run.path}"]).recipe.train.args == {}


def test_a_stored_card_takes_new_scores_and_does_not_pass_for_edited(project, cli):
    run = runner.run(open_run(SCORED).path, ["metrics=[chrf]"])
    card = (run.model_dir / "README.md").read_text()
    assert (run.id, "| chrf |" in card, "token_f1" in card) == (SCORED, True, False)
    freed = cli("clean", "--dry-run", "--json").json["items"]
    assert str(open_run(REFINED).model_dir) in [item["path"] for item in freed]


def test_a_stage_of_revision_2_keeps_its_id_and_its_split(here, cli):
    shutil.copytree(FIXTURES / "revision_2", here, dirs_exist_ok=True)
    base, stage = open_run("r4194c7967d57"), open_run("rded23ffe85a3")
    data = stage.recipe.data
    assert (data.split_by, data.max_held_out, stage.recipe.train.eval_every) == ("row", None, 100)
    assert cli(f"recipe={base.path}", "--json").json["id"] == base.id
    scored = cli("eval", base.id, "--json").json[-1]
    assert scored["eval_loss"] == pytest.approx(base.summary.eval_loss, abs=1e-5)

    to_continue, _ = offered(cli("recipe=refined", "--json"))
    summary = cli(*to_continue).json
    assert (summary["id"], summary["resumed_from"]) == (stage.id, 3)
    unbroken = json.loads(Path("unbroken.json").read_text())
    assert tiny.losses(stage) == pytest.approx(unbroken["losses"], abs=1e-4)
    assert summary["scores"] == pytest.approx(unbroken["scores"], abs=1e-4)
    assert summary["overlap"] == {"": 3}
    assert cli(f"recipe={stage.path}", "--json").json == summary

    # The base trained on a copy of every prompt, which its data still shows.
    anew = cli(
        "check", "recipe=refined", f"model.source={base.id}", "train.keep_best=false", "--json"
    )
    assert (anew.json["train_examples"], anew.json["eval_examples"]) == (12, 0)


def test_a_finished_run_of_30ad813_opens_in_every_command(here, cli):
    shutil.copytree(FIXTURES / "moved_project", here, dirs_exist_ok=True)
    winner, child = open_run("ra96d487f4aae"), open_run("rced1f0692502")
    for command in ("generate {} the", "report {}", "merge {}", f"diff {{}} {winner.id}"):
        assert cli(*command.format(child.id).split()).status == 0
    assert cli(f"recipe={child.path}", "--json").json["id"] == child.id


def test_an_id_needs_no_tokens_and_no_model(basics):
    script = (
        "import sys\nfrom runner.config.compose import compose\n"
        "from runner.resolve import resolve\n"
        "print(resolve(compose(sys.argv[1:]).recipe).id, *sys.modules)"
    )
    run_id, *modules = subprocess.check_output([sys.executable, "-c", script, *basics]).split()
    assert not {b"torch", b"transformers", b"tokenizers"} & set(modules)
    assert not Path("outputs/.cache/tokens").exists()
    assert runner.run(None, basics).id == run_id.decode()


def test_a_report_counts_the_overlap_that_an_earlier_release_did_not(here, cli):
    shutil.copytree(FIXTURES / "revision_2", here, dirs_exist_ok=True)
    (run,) = (run for run in list_runs(Path("outputs")) if run.summary.name == "copies")
    file = Path(run.recipe.data.train[0].path)
    prompts = [json.loads(line)["prompt"] for line in file.read_text().splitlines()]
    prompts = ["".join(prompt.lower().split()) for prompt in prompts]
    shown = cli("preview", f"recipe={run.id}", "--rows", "all", "--json").json
    trained = {int(row["source"].rpartition(":")[2]) - 1 for row in shown}
    seen = {prompts[number] for number in trained}
    leaked = sum(prompt in seen for number, prompt in enumerate(prompts) if number not in trained)
    answer = cli("report", run.id, "--table=csv")
    assert next(csv.DictReader(answer.out.splitlines()))["overlap"] == str(leaked) != "0"
    assert "had a prompt that was trained on" in answer.err
    file.unlink()
    assert "it is not known whether" in cli("report", run.id, "--table=csv").err


def test_a_run_is_handed_back_by_its_id(project, cli):
    answer = cli(f"recipe={SCORED[:6]}", "sweep.confirm=2", "--json")
    assert answer.json["id"] == SCORED
    assert "sweep.confirm has no effect on a single run" in answer.err
    assert "no run id in outputs" in cli("recipe=r0123456").err


@pytest.mark.slow
def test_a_sweep_of_an_earlier_release_is_told_to_start_anew_for_more_seeds(project, cli):
    command = ["-m", "recipe=search", "sweep.confirm=2", "--json"]
    old = cli(*command, "training_revision=1")
    assert "sweep.confirm trained nothing" in old.err
    assert "add sweep.confirm=2" not in old.err
    assert "anew with sweep.confirm=2 and without training_revision" in old.err
    assert "Confirming" in cli(*command).err
