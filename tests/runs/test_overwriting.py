"""No command overwrites an input file, a run's own file, or the user's edits to a model card."""

import shutil
from pathlib import Path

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
