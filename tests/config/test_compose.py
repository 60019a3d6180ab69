"""Composing recipes: what wins, and how mistakes are reported."""

import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.config.library import Library
from runner.config.saved import read_saved_recipe
from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_to_yaml

from support.config_files import refusal

pytestmark = pytest.mark.usefixtures("here")
MINIMAL = {
    "model": {"source": "a"},
    "data": {"train": "b"},
    "adapter": {"kind": "lora"},
    "optimizer": {"kind": "adamw"},
}


def recipe(*arguments):
    return compose(arguments).recipe


def mine(text, encoding="utf-8"):
    Path("recipes").mkdir(exist_ok=True)
    Path("recipes/mine.yaml").write_bytes(text.encode(encoding))
    return "recipe=mine"


@pytest.mark.parametrize("name", Library().options("recipe"))
def test_every_bundled_recipe_composes(name):
    assert recipe(f"recipe={name}").name == name


@pytest.mark.parametrize("group", Library().groups())
def test_every_option_composes_and_changes_something(group):
    options = Library().options(group)
    extra = ["train.learning_rate=1"]
    if group == "model":
        extra.append("adapter=none")
    needs = {"grpo": ["objective.rewards=chrf"]}
    found = {recipe(f"{group}={n}", *extra, *needs.get(n, [])).model_dump_json() for n in options}
    assert len(found) == len(options)


@pytest.mark.parametrize("typo", ["adapter.rnak=4", "+adapter.rnak=4", "++adapter.rnak=4", None])
def test_a_typo_suggests_the_key(typo):
    message = refusal(typo or mine("adapter:\n  rnak: 4\n"))
    assert "adapter.rnak" in message
    assert "Did you mean adapter.rank?" in message
    assert ("command line" if typo else "mine.yaml") in message


def test_all_mistakes_are_reported_together():
    message = refusal(mine("train:\n  batch_size: 0\n  schedule: cosin\nsed: 1\n"), "lr=1")
    assert message.startswith("4 problems")
    for part in ("train.batch_size", "mean cosine?", "mean seed?", "mean train.learning_rate?"):
        assert part in message


def test_yaml_scalars_mean_what_they_say():
    found = recipe(
        mine("name: no\nmerge: no\ntrain:\n  learning_rate: 3e-4\ndata:\n  group_by: 007\n")
    )
    assert (found.name, found.merge) == ("no", False)
    assert (found.train.learning_rate, found.data.group_by) == (3e-4, "007")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_recipes_as_windows_saves_them(encoding):
    assert recipe(mine("name: på\r\nseed: 7\r\n", encoding)).name == "på"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sets nothing"),
        ("seed: 1\nseed: 2\n", "mine.yaml:2: seed is set twice"),
        ("train:\n\tepochs: 2\n", "not tabs"),
        ("```yaml\nseed: 1\n```\n", "code fence"),
        ("data:\n  system: Note: be brief\n", "single quotes"),
        ("data:\n  template: {prompt} x\n", "single quotes"),
        ('data:\n  train: "C:\\data.csv"\n', "backslashes"),
        ("adapter: dora\n", "override /adapter: dora"),
        ("defaults:\n  - adapter: dora\n", "override /adapter: dora"),
        ("defaults:\n  - override /adapter: dorra\n", "Did you mean dora?"),
        ("defaults:\n  - mine\n", "include itself"),
        ("a: &a [*a]\n", "mine.yaml"),
        ("name: !!python/name:os.system\n", "mine.yaml:1"),
        ("name: ${nothing}\n", "literal"),
        ("train:\n  epochs: 1\n  max_steps: 2\n", "not both"),
        ("train:\n  args:\n    gradient_accumulation_steps: 2\n", "use train.batch_size"),
        ("train:\n  args:\n    fsdp: full_shard\n", "use hardware=fsdp"),
    ],
)
def test_slips_in_a_recipe_name_their_cause(text, cause):
    assert cause in refusal(mine(text))


@pytest.mark.parametrize(
    "line", ["  epochs:\xa02", "\xa0\xa0epochs: 2", "  epochs: 2\xa0", "  epochs: \u202f2"]
)
def test_a_space_from_a_web_page_is_named_with_its_line(line, capsys):
    refusal(mine(f"name: a\xa0b\ntrain:\n{line}\n"))
    assert re.search("mine.yaml:3: .*no-break space", capsys.readouterr().err)


@pytest.mark.parametrize("name", ["a=b.jsonl", "a,b.jsonl", "a b.jsonl", "på.jsonl", "a[1].jsonl"])
def test_awkward_paths_need_no_quoting(name):
    Path(name).touch()
    Path(f"{name}.yaml").write_text("seed: 5\n")
    found = recipe(f"recipe={name}.yaml", f"data.train={name}")
    assert (found.seed, found.data.train[0].path) == (5, name)


def test_a_comma_without_multirun_shows_both_ways_out():
    assert "add -m" in (message := refusal("data.train=a,b"))
    assert "\"data.train='a,b'\"" in message


def test_a_command_line_option_beats_the_recipe_and_says_so():
    composed = compose(["recipe=snip_lora", "adapter=all_linear"])
    assert (composed.recipe.adapter.targets, composed.recipe.adapter.rank) == (["all-linear"], 4)
    assert "adapter.targets" in composed.notices[0]
    assert recipe(
        "recipe=snip_lora", "adapter.targets=c_fc", "adapter=all_linear"
    ).adapter.targets == ["c_fc"]


def test_keys_stay_unless_the_new_option_does_not_take_them():
    dora = recipe("recipe=snip_lora", "adapter=dora").adapter
    assert (dora.dora, dora.rank, len(dora.targets)) == (True, 4, 3)
    assert "drops the recipe's adapter.rank" in str(
        compose(["recipe=snip_lora", "adapter=none"]).notices
    )
    assert "does not apply to adapter=none" in refusal("adapter=none", "adapter.rank=2")
    assert recipe("recipe=snip_pretrain", "model=smollm2").model.architecture is None
    assert recipe("recipe=snip_lora", "model=snip", "adapter=none").model.source is None


def test_setting_one_length_clears_the_other():
    assert recipe("recipe=snip_lora", "train.epochs=2").train.max_steps is None
    assert recipe("recipe=lokr_phi2", "train.max_steps=2").train.epochs is None
    assert recipe(mine("defaults:\n  - snip_lora\ntrain:\n  epochs: 3\n")).train.max_steps is None


@pytest.mark.parametrize(("name", "option"), [("snip_lora", "prodigy"), ("lokr_prodigy", "adamw")])
def test_swapping_prodigy_needs_a_rate_on_the_command_line(name, option):
    assert "rate of its own" in refusal(f"recipe={name}", f"optimizer={option}")
    assert (
        recipe(f"recipe={name}", f"optimizer={option}", "train.learning_rate=0.1").optimizer.kind
        == option
    )


def test_alpha_can_follow_the_rank():
    assert recipe("adapter.rank=3", "adapter.alpha=${mul:2,${adapter.rank}}").adapter.alpha == 6


def test_own_options_are_found_and_come_first(here):
    for folder, source in (("conf", "ours"), ("elsewhere", "theirs")):
        Path(folder, "model").mkdir(parents=True)
        Path(folder, "model/phi2.yaml").write_text(f"source: {source}\n")
    assert recipe("model=phi2").model.source == ["ours"]
    assert compose(["model=phi2"], here / "elsewhere").recipe.model.source == ["theirs"]


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(["${", "}", "\\", "no", "1e3", "\n", ": ", "å", "x", "~"]), min_size=1)
)
def test_a_saved_recipe_keeps_any_text(tmp_path_factory, pieces):
    file = tmp_path_factory.getbasetemp() / "saved.yaml"
    saved = Recipe.model_validate(MINIMAL).replace("samples", prompts=["".join(pieces)])
    file.write_text(recipe_to_yaml(saved), encoding="utf-8")
    assert read_saved_recipe(file).samples == saved.samples == recipe(f"recipe={file}").samples


def test_hydra_flags_show_what_would_run(cli):
    shown = yaml.safe_load(cli("recipe=snip_lora", "adapter=all_linear", "--cfg", "job").out)
    assert (shown["adapter"]["targets"], shown["train"]["max_steps"]) == (["all-linear"], 300)
    assert "RecipeSweeper" in cli("--cfg", "hydra").out
    assert "recipe/snip_lora" in cli("recipe=snip_lora", "--info", "defaults").out
    assert "hydra/launcher" in cli("--hydra-help").out
