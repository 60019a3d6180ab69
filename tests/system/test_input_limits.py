"""Interpolations and templates that would exhaust time or memory are refused.

`benchmarks/limits.py` times the refusals.
"""

import json
from pathlib import Path

import pytest

from support.short_refusals import refusal

SHOWS = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    "reference", ["${samples.prompts.N}", "${.N}", "${oc.select:samples.prompts.N}"]
)
@pytest.mark.sampled(1)
def test_interpolations_that_multiply_are_refused(cli, reference):
    prompts = ["x" * 10, *(reference.replace("N", str(level)) * 9 for level in range(8))]
    Path("many.yaml").write_text(json.dumps({"samples": {"prompts": prompts}}))
    assert "interpolations take more than" in refusal(cli("check", "recipe=many.yaml"))


def test_many_plain_interpolations_are_resolved(cli):
    Path("many.yaml").write_text(json.dumps({"samples": {"prompts": ["${seed}"] * 100}}))
    shown = cli("recipe=many.yaml", "--cfg", "job", "--json").json
    assert shown["samples"]["prompts"] == ["42"] * 100
    assert "two numbers" in refusal(cli("check", "name=${mul:x,10000000000}"))


@pytest.mark.parametrize(
    "start",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(x='x') %}{% for i in range(60) %}{% set n.x = n.x ~ n.x %}"
        "{% endfor %}",
        "{{ 'x' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for i in range(99999) %}{{ 'x' * 99 }}{% endfor %}",
        "{% for a in messages[-1].content %}{% for b in messages[-1].content %}"
        "{% for c in messages[-1].content %}{% endfor %}{% endfor %}{% endfor %}",
    ],
    ids=["loop", "doubling", "product", "power", "output", "cubic"],
)
@pytest.mark.sampled(3)
def test_a_template_that_runs_away_is_refused(cli, basics, start):
    Path("own.jinja").write_text(start + SHOWS)
    message = refusal(cli("check", *basics, "data.template=own.jinja"))
    assert "the chat template takes more than" in message


def test_a_template_that_calls_itself_for_ever_is_refused(cli, basics):
    Path("own.jinja").write_text("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + SHOWS)
    assert "recursion" in refusal(cli("check", *basics, "data.template=own.jinja"))
