"""The held-out split of data that has several sources."""

from support import tiny
from support.data_files import ROWS


def test_a_source_that_the_split_takes_whole_is_named(cli, basics):
    tiny.write_rows("one.jsonl", ROWS[:1])
    both = [*basics, "data.holdout=0.9", "data.train=[rows.jsonl,one.jsonl]"]
    assert "one.jsonl: the held-out split took all its rows" in cli("check", *both).err
    weighted = "data.train=[{path:rows.jsonl,weight:1},{path:one.jsonl,weight:1}]"
    answer = cli("check", *both, weighted)
    assert (answer.status, "the held-out split took all" in answer.err) == (2, True)
