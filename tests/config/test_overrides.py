"""Command-line overrides that Hydra's own parser would get wrong."""

import pytest

from runner.sweeps.space import read_space


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("sort(range(4,9,4),reverse=true)", ["8", "4"]),
        ("sort(range(9,1,-3))", ["3", "6", "9"]),
        ("int(sort(sweep=range(1,6,2), reverse=true))", ["5", "3", "1"]),
    ],
)
def test_a_sorted_range_keeps_its_values(expression, values):
    assert (
        read_space(["recipe=snip_lora", f"adapter.rank={expression}"], None).axes[0].values
        == values
    )
