"""The sample generations that a run logs while it trains."""

from pathlib import Path

from support import tiny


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
