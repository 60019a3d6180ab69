"""Which rows are held out."""

import pytest

from support import tiny


@pytest.fixture
def lines(cli, basics):
    """Returns the line numbers of the rows that `preview` shows with these arguments."""

    def call(*more):
        rows = cli("preview", *basics, "--rows", "all", "--json", *more).json
        return [int(row["source"].rpartition(":")[2]) for row in rows]

    return call


def test_the_split_moves_with_split_seed_only(lines):
    held_out = lines("--held-out")
    assert sorted(held_out + lines()) == list(range(1, 26))
    assert len(held_out) == 5
    assert lines("--held-out", "seed=1") == held_out
    assert lines("--held-out", "data.split_seed=1") != held_out


def test_groups_stay_on_one_side(lines):
    tiny.write_rows("rows.jsonl", [row | {"tree": n // 5} for n, row in enumerate(tiny.TEXTS)])
    assert len({(line - 1) // 5 for line in lines("--held-out", "data.group_by=tree")}) == 1
