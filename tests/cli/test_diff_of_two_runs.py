"""`diff` shows how two runs differ in their settings, data and scores."""

import shutil
from pathlib import Path

from support import tiny


def test_diff_shows_settings_data_and_the_paired_comparison(train, cli):
    tiny.write_rows("test.jsonl", tiny.CONVERSATIONS[:20])
    shutil.copy("rows.jsonl", "copy.jsonl")
    slow = train("data.eval=test.jsonl", "train.learning_rate=1e-5")
    fast = train("data.eval=test.jsonl", "data.train=copy.jsonl", "train.log_every=3")
    found = cli("diff", slow.id, fast.id, "--json").json
    assert (found["settings"], found["data"]) == ({"train.learning_rate": [1e-5, 1e-2]}, {})
    loss = found["scores"]["eval_loss"]
    assert loss["values"] == [slow.summary.eval_loss, fast.summary.eval_loss]
    assert loss["verdict"] == f"{fast.id} is better"
    by_eval = cli("eval", slow.id, fast.id, "--json").json[-1]["p_values"][slow.id]
    assert loss["p_value"] == by_eval["eval_loss"]
    assert "The data is the same." in cli("diff", slow.id, fast.id).out
    assert "This compares two models." in cli("diff", slow.id, fast.id).out

    summary = slow.summary
    summary.lineage.git_commit, summary.lineage.git_dirty = "0123456789ab" + "c" * 28, True
    slow.save_summary(summary)
    other = cli("diff", slow.id, fast.id, "--json").json["other"]
    assert other == {"git_commit": ["0123456789ab", None], "git_dirty": [True, None]}
    page = Path(cli("report", slow.id, "--json").json["path"]).read_text()
    assert "0123456789ab</code>, with uncommitted changes" in page

    reseeded = train("data.eval=test.jsonl", "data.train=copy.jsonl", "seed=1")
    assert "only the seed differs" in cli("diff", fast.id, reseeded.id).out
    tiny.write_rows("test.jsonl", tiny.CONVERSATIONS[1:21])
    edited = train("data.eval=test.jsonl", "data.train=copy.jsonl")
    found = cli("diff", fast.id, edited.id, "--json").json
    assert list(found["settings"]) == ["data.eval"]
    assert list(found["data"]) == ["file test.jsonl", "held_out_hash"]
    assert found["scores"]["eval_loss"]["verdict"] == "not compared: on different rows"
