"""`runs` shows the settings in which the listed runs differ."""

import shutil

from support import tiny


def test_runs_shows_defaults_and_compares_files_by_their_contents(train, cli):
    quick = ["train.max_steps=1", "merge=false"]
    shutil.copy("rows.jsonl", "copy.jsonl")
    train(*quick)
    train(*quick, "adapter.rank=4", "data.train=copy.jsonl", "train.log_every=3")
    listed = cli("runs", "--json").json
    assert [run["settings"] for run in listed] == [{"adapter.rank": 16}, {"adapter.rank": 4}]
    header, _, second = (line.split() for line in cli("runs").out.splitlines())
    assert (header[2], second[2]) == ("adapter.rank", "4")

    tiny.write_rows("rows.jsonl", tiny.CONVERSATIONS[1:])
    train(*quick, "name=edited")
    files = [run["settings"]["data.train"] for run in cli("runs", "--json").json]
    assert files[0] == files[1] != files[2]
    assert [run["settings"] for run in cli("runs", "edited", "--json").json] == [{}]
