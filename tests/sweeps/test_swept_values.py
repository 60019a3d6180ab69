"""Each trial gets exactly the value that was listed, however the sweep was written."""

import json
from operator import attrgetter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runner.config.overrides import spell
from runner.config.python_values import as_override_arguments
from runner.config.yaml_files import escape
from runner.errors import UserError
from runner.sweeps.space import read_space

PIECES = [*" %,'\"\\{}[]()=:?#$é\n", "a", "1", "null", "true", "1e-4", "${x}", "{question}"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
BASE = ["model.source=none", "data.train=rows.jsonl"]


def in_recipe(folder, key, values):
    file = folder / "swept.yaml"
    file.write_text(json.dumps({"sweep": {"over": {key: escape(values)}}}))
    return [f"recipe={file}"]


WAYS = {
    "recipe": in_recipe,
    "python": lambda _, key, values: as_override_arguments({key: values}, sweeps=True),
    "commas": lambda _, key, values: [f"{key}={','.join(map(spell, escape(values)))}"],
    "choice": lambda _, key, values: [f"{key}=choice({','.join(map(spell, escape(values)))})"],
}


def recipes_of(arguments):
    space = read_space([*BASE, *arguments], None)
    return [space.compose([*space.fixed, *point]).recipe for point in space.grid()]


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=5)
@given(st.lists(TEXTS, min_size=10, max_size=10, unique=True))
@example(["50% a", 'Say "yes", or no', "{question} {context}", "null", "true", "1e-4", "a\\", None])
def test_any_text_arrives_unchanged(tmp_path_factory, way, texts):
    arguments = WAYS[way](tmp_path_factory.mktemp("recipe"), "data.system", texts)
    assert [recipe.data.system for recipe in recipes_of(arguments)] == texts


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("data.max_rows", [16, 64, None]),
        ("data.columns", [{"prompt": "{question} {context}"}, {"prompt": "Q: {question}, or"}]),
    ],
)
def test_null_and_mappings_can_be_swept(tmp_path, way, key, values):
    assert list(map(attrgetter(key), recipes_of(WAYS[way](tmp_path, key, values)))) == values


@pytest.mark.parametrize("way", ["recipe", "python", "choice"])
def test_text_is_read_as_a_number_for_a_key_that_takes_no_text(tmp_path, way):
    arguments = WAYS[way](tmp_path, "train.learning_rate", ["1e-4", "2e-4"])
    assert [recipe.train.learning_rate for recipe in recipes_of(arguments)] == [1e-4, 2e-4]


def test_an_interpolation_can_be_swept():
    assert [recipe.seed for recipe in recipes_of(["seed=${data.split_seed},7"])] == [0, 7]


def test_words_need_no_quotes_and_an_empty_list_is_refused(tmp_path):
    space = read_space([*BASE, *in_recipe(tmp_path, "adapter", ["lora", "dora"])], None)
    assert space.grid() == [("adapter=lora",), ("adapter=dora",)]
    with pytest.raises(UserError, match="empty"):
        recipes_of(in_recipe(tmp_path, "seed", []))
