"""A mistyped command gets advice on what to type instead."""

import pytest

from support.facts import run_on_facts


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


def test_a_wrong_word_in_place_of_a_run_says_what_to_type(tuned, cli):
    where = f"output_dir={tuned.output_dir}"
    assert tuned.id in cli("generate", tuned.summary.name, "Hi", where).err
    assert "data.eval=rows.jsonl" in cli("eval", tuned.path, "rows.jsonl").err
    assert "recipe=mine" in cli("check", "mine").err


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train recipe=snip_lora", "leave that word out"),
        ("init mine rows.jsonl", "data.train=rows.jsonl"),
        ("diff r123", "required: OTHER_RUN"),
        ("generate r123 I lost my card", "needs quotes"),
    ],
)
def test_a_mistyped_command_gets_the_right_advice(cli, command, advice):
    answer = cli(*command.split())
    assert (answer.status, advice in answer.err) == (2, True), answer.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("runs --sort=colour", "--sort takes one of id, name, status"),
        ("forecast r123 a.csv --every=2", "--every needs --backtest"),
        ("forecast r123 a.csv --plot=a.gif", "--plot takes a .png, .svg or .pdf file"),
        ("generate r123 hi --top-p=2", "--top-p: expected a number from 1e-06 to 1, not 2"),
    ],
)
def test_a_wrong_option_points_to_the_commands_help(cli, command, message):
    name, *arguments = command.split()
    answer = cli(name, *arguments)
    assert (answer.status, message in answer.err) == (2, True), answer.err
    assert answer.err.endswith(f". See `python -m runner {name} --help`.\n")


def test_an_empty_first_argument_is_no_command(cli):
    answer = cli("")
    assert (answer.status, "no such command" in answer.err) == (2, True)
