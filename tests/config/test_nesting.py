"""A recipe that is nested too deeply, or that extends itself, is refused with its true cause."""

from pathlib import Path

import pytest

from support.short_refusals import refusal


@pytest.mark.parametrize("depth", [45, 200, 5000])
@pytest.mark.parametrize("marks", [("{a: ", "}"), ("[", "]")])
def test_deep_nesting_is_named(cli, depth, marks):
    value = marks[0] * depth + "1" + marks[1] * depth
    Path("deep.yaml").write_text(f"data:\n  template_args: {value}\n")
    for argument in ("recipe=deep.yaml", f"data.template_args={value}"):
        assert "more than 40 deep" in refusal(cli("check", argument))


def test_nesting_up_to_the_limit_is_read_and_a_real_cycle_is_named(cli):
    Path("deep.yaml").write_text("data:\n  template_args: " + "{a: " * 38 + "1" + "}" * 38)
    assert cli("recipe=deep.yaml", "--cfg", "job").status == 0
    Path("recipes").mkdir()
    Path("recipes/one.yaml").write_text("defaults: [other]\n")
    Path("recipes/other.yaml").write_text("defaults: [one]\n")
    assert "its defaults include itself" in refusal(cli("check", "recipe=one"))
