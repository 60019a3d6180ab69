"""What users of Hydra type works, or is refused with what to type in its place."""

from pathlib import Path

import pytest
import yaml

import runner
from runner.config.compose import compose
from runner.config.library import GROUPS, Library
from runner.sweeps.space import read_space

from support.config_files import refusal, save

pytestmark = pytest.mark.usefixtures("here")


def recipe(*arguments):
    return compose(arguments).recipe


@pytest.mark.parametrize("option", ["dora", "lora"])
def test_a_bundled_adapter_keeps_the_rank_and_targets_of_the_recipes_option(option):
    save({
        "conf/adapter/wide.yaml": "defaults: [all_linear, _self_]\nrank: 64\n",
        "recipes/mine.yaml": "defaults:\n  - override /adapter: wide\n",
    })  # fmt: skip
    adapter = recipe("recipe=mine", f"adapter={option}").adapter
    assert (adapter.targets, adapter.rank, adapter.dora) == (["all-linear"], 64, option == "dora")
    assert recipe("recipe=instruct_lora", f"adapter={option}").adapter.targets == ["all-linear"]
    assert recipe("recipe=mine", "adapter=lokr").adapter.kind == "lokr"
    assert recipe("recipe=mine", "adapter=none").adapter.kind == "none"


def test_init_writes_the_targets_that_the_command_line_keeps(cli):
    assert cli("init", "mine", "recipe=answers_grpo", "adapter=dora", "~tracker").status == 0
    written = recipe("recipe=mine")
    assert (written.adapter.targets, written.tracker.kind) == (["all-linear"], "none")


def test_an_option_that_extends_another_wins_over_the_recipe_as_a_whole():
    save({"conf/adapter/wide.yaml": "defaults: [all_linear, _self_]\nrank: 64\n"})
    adapter = recipe("recipe=snip_lora", "adapter=wide").adapter
    assert (adapter.targets, adapter.rank, adapter.alpha) == (["all-linear"], 64, 8)


@pytest.mark.parametrize(
    ("group", "text", "key", "value"),
    [
        ("train", "batch_size: 3", "batch_size", 3),
        ("vocab", "tokens: [a]", "tokens", ["a"]),
        ("samples", "prompts: [a]", "prompts", ["a"]),
        ("alerts", "loss_above: 3", "loss_above", 3),
        ("backup", "dir: a", "dir", "a"),
    ],
)
def test_any_section_is_a_config_group(group, text, key, value):
    save({
        f"conf/{group}/mine.yaml": text,
        "recipes/overrides.yaml": f"defaults:\n  - override /{group}: mine\n",
        "recipes/lists.yaml": f"defaults:\n  - snip_lora\n  - /{group}: mine\n",
    })  # fmt: skip
    for choice in (f"{group}=mine", f"+{group}=mine", "recipe=overrides", "recipe=lists"):
        assert getattr(getattr(recipe(choice), group), key) == value
    assert group in runner.api.recipes().options


def test_every_section_is_listed_as_a_group_and_has_a_place_in_the_defaults_list():
    sections = {key for key, value in runner.api.compose().as_json().items() if type(value) is dict}
    assert sections | {"vars"} == set(GROUPS)
    defaults = yaml.safe_load(Library().primary_file().read_text())["defaults"]
    assert {next(iter(entry)) for entry in defaults[2:]} == {"recipe", *GROUPS}


def test_a_group_that_the_recipe_lists_can_be_swapped_and_a_new_one_needs_no_plus():
    save({
        "conf/pace/a.yaml": "# @package train\nbatch_size: 3\nlog_every: 3\n",
        "conf/pace/b.yaml": "# @package train\nbatch_size: 4\n",
        "recipes/mine.yaml": "defaults:\n  - /pace: a\ntrain: {batch_size: 9}\n",
    })  # fmt: skip
    swapped = recipe("recipe=mine", "pace=b").train
    assert swapped == recipe("pace=b").train == recipe("train.batch_size=4").train


def test_helper_values_count_in_the_id_only_through_the_keys_that_use_them(train):
    helpers = "vars: {size: 2, unused: '${oc.env:NOT_SET}'}\n"
    save({"mine.yaml": helpers + "adapter:\n  rank: ${vars.size}\n"})
    run = train("recipe=mine.yaml", "vars.size=3", "merge=false")
    assert run.recipe.adapter.rank == 3
    assert train("adapter.rank=3", "name=mine", "merge=false").id == run.id
    assert "Did you mean vars.size?" in refusal("recipe=mine.yaml", "vars.sise=3")
    assert recipe("vars.size=5", "seed=${vars.size}").seed == 5


def test_hydras_resolver_reads_its_runtime_and_the_command(here):
    name = "${hydra:runtime.choices.adapter} ${hydra:job.override_dirname} \\${hydra:kept}"
    save({"mine.yaml": f"name: {name}\noutput_dir: ${{hydra:runtime.cwd}}/runs\n"})
    found = recipe("seed=2", "recipe=mine.yaml", "adapter=dora")
    assert found.name == "dora adapter=dora,recipe=mine.yaml,seed=2 ${hydra:kept}"
    assert found.output_dir == f"{here}/runs"


def test_all_trials_of_a_sweep_have_the_same_time():
    space = read_space(["seed=1,2", "adapter=lora,dora", "name=${now:%f}"], None)
    assert len({space.compose([*space.fixed, *point]).recipe.name for point in space.grid()}) == 1


@pytest.mark.parametrize(
    ("overrides", "same_as"),
    [
        (["optimizer.betas.0=0.8"], "optimizer.betas=[0.8,0.999]"),
        (["data.train=a", "data.train.0.weight=2"], "data.train={path:a,weight:2}"),
        (["data.train=a", "data.train.split=test"], "data.train={path:a,split:test}"),
        (["data.train=[a]", "data.train.split=test"], "data.train={path:a,split:test}"),
        (["data.train=[a,b]", "data.train.1.split=c"], "data.train=[a,{path:b,split:c}]"),
        (["data.train=[a,b]", "data.train={path:c}"], "data.train=c"),
        (["data.eval={path:a}", "data.eval.0.split=b"], "data.eval={path:a,split:b}"),
        (["data.also_eval.x=a", "data.also_eval.x.split=b"], "data.also_eval.x={path:a,split:b}"),
        (["adapter.targets=a", "adapter.targets.0=b"], "adapter.targets=b"),
        (["~tracker"], "tracker=none"),
        (["~adapter=lora"], "adapter=none"),
    ],
)
def test_an_override_reaches_into_defaults_lists_and_short_forms(overrides, same_as):
    assert recipe(*overrides) == recipe(same_as)


def test_a_swept_source_keeps_a_key_that_is_typed_after_it():
    space = read_space(["data.train=a,b", "data.train.split=test"], None)
    sources = [space.compose([*space.fixed, *point]).recipe.data.train for point in space.grid()]
    assert [(each.path, each.split) for (each,) in sources] == [("a", "test"), ("b", "test")]


def test_the_search_path_is_read_as_yaml_1_2_and_its_errors_name_the_file(monkeypatch):
    save({"team/vars/mine.yaml": "answer: no\n", "team/adapter/mine.yaml": "kind: lora\nrnak: 3\n"})
    monkeypatch.syspath_prepend(Path.cwd())
    save({"team/__init__.py": ""})
    for entry in ("file://team", "pkg://team", "'file://${oc.env:NOT_SET,team}'"):
        assert compose([f"hydra.searchpath=[{entry}]", "vars=mine"]).variables == {"answer": "no"}
    assert "team/adapter/mine.yaml" in refusal("hydra.searchpath=[file://team]", "adapter=mine")


def test_a_primary_config_of_ones_own_gets_the_default_of_each_group_that_it_leaves_out(cli):
    save({"team/base.yaml": "defaults:\n  - model: phi2\n", "more/train/fast.yaml": "epochs: 3\n"})
    flags = ["--config-path", "team", "--config-name", "base.yaml", "--config-dir", "more"]
    shown = cli(*flags, "train=fast", "--cfg", "job", "--json").json
    assert (shown["name"], shown["model"]["source"]) == ("base", "microsoft/phi-2")
    assert (shown["adapter"]["kind"], shown["train"]["epochs"]) == ("lora", 3)
    save({"team/config.yaml": "seed: 5\n", "more/adapter/lora.yaml": "kind: lora\nrank: 5\n"})
    shown = cli("-cp", "team", "-cd", "more", "--cfg", "job", "--json").json
    assert (shown["seed"], shown["adapter"]["rank"]) == (5, 5)


def test_a_primary_config_may_extend_the_runners_own():
    save({"conf/mine.yaml": "defaults: [recipe_runner, override adapter: dora, _self_]\nseed: 3\n"})
    assert recipe("hydra.job.config_name=mine") == recipe("adapter=dora", "seed=3", "name=mine")


def test_a_stored_run_is_no_primary_config_as_that_would_skip_its_check_for_code(train, cli):
    answer = cli("-cp", train("merge=false").path, "-cn", "recipe")
    assert (answer.status, "so type recipe=" in answer.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["hydra.run.dir=runs"], "output_dir=FOLDER"),
        (["hydra.sweep.dir=runs"], "output_dir=FOLDER"),
        (["hydra.sweep.subdir=${hydra.job.num}"], "name=NAME"),
        (["hydra.job.chdir=true"], "working folder"),
        (["hydra.output_subdir=.hydra"], "recipe.yaml"),
        (["hydra.verbose=true"], "run.log"),
        (["hydra/job_logging=default"], "run.log"),
        (["hydra.help.header=x"], "own help"),
        (["recipe=sets_dir"], "recipes/sets_dir.yaml): the folders"),
        (["hydra.searchpath=[file://absent]"], "no folder absent"),
        (["hydra.job.config_name=snip_lora"], "type recipe=snip_lora"),
        (["name=${hydra:job.num}"], "once a job has started"),
        (["recipe=open"], "type data.train=VALUE"),
        (["recipe=open", "data.train.split=test"], "type data.train=VALUE"),
        (["recipe=open", "data.train.0.weight=2"], "type data.train=VALUE"),
        (["recipe=listed", "vars.nested.rat=1"], "Did you mean vars.nested.rate?"),
        (["recipe=listed", "vars={nested:{rat:1}}"], "Did you mean vars.nested.rate?"),
        (["recipe=listed", "vars.rate=1"], "no interpolation reads it"),
        (["recipe=listed", "data.train.0=c"], "override the key that it reads"),
        (["recipe=snip_lora", "+trial=prodigy"], "rate of its own"),
        (["+trial=headless"], "# @package _global_"),
        (["+trials=prodigy"], "Did you mean trial?"),
        (["recipe=lokr_prodigy", "~data.train.0"], "set the whole list"),
        (["train.=1"], "train. is no key"),
        (["optimizer.betas.-1=0.5"], "is no key"),
        (["seed=${vars.a}", "vars.a=???"], "type vars.a=VALUE"),
        (["recipe=snip_lora", "~train.learning_rate=5"], "its value is 0.002"),
        (["recipe=snip_lora", "+seed=5"], "leave out the +"),
        (["data=instruction_mix", "data.train.split=a"], "data.train.0.split"),
        (["data.train.1.weight=1"], "no item 1"),
        (["data.columns=null"], "type ~data.columns"),
        (["train=slow"], "conf/train/slow.yaml"),
        (["recipe=snip_lora", "optimizer.kind=prodigy"], "rate of its own"),
    ],
)
def test_what_cannot_work_is_refused_with_what_to_type(arguments, advice):
    save({
        "recipes/sets_dir.yaml": "hydra:\n  run:\n    dir: runs\n",
        "recipes/open.yaml": "data:\n  train: ???\n",
        "recipes/listed.yaml": "vars: {files: [a, b], nested: {rate: 1}}\n"
        "data:\n  train: ${vars.files}\ntrain:\n  learning_rate: ${vars.nested.rate}\n",
        "conf/trial/prodigy.yaml": "# @package _global_\ndefaults: [override /optimizer: prodigy]",
        "conf/trial/headless.yaml": "optimizer: {weight_decay: 0.1}\n",
    })  # fmt: skip
    assert advice in refusal(*arguments)


def test_a_rate_that_comes_with_prodigy_or_through_a_helper_value_is_its_own():
    save({
        "conf/trial/a.yaml": "# @package _global_\ndefaults: [override /optimizer: prodigy]\n"
        "train: {learning_rate: 0.7}\nhydra:\n",
        "mine.yaml": "vars: {rate: 1e-4}\ntrain:\n  learning_rate: ${vars.rate}\n",
    })  # fmt: skip
    assert recipe("recipe=snip_lora", "+trial=a").train.learning_rate == 0.7
    assert recipe("recipe=mine.yaml", "optimizer=prodigy", "vars.rate=1").train.learning_rate == 1


def test_an_option_may_be_a_list_or_be_named_like_a_number_and_a_section_may_be_interpolated():
    save({
        "conf/metrics/answers.yaml": "- exact_match\n",
        "conf/train/1e-4.yaml": "learning_rate: 1e-4\n",
        "conf/train/100.yaml": "max_steps: 100\n",
        "mine.yaml": "vars: {base: {epochs: 3}}\ntrain: ${vars.base}\n",
    })  # fmt: skip
    assert recipe("metrics=answers").metrics == recipe("metrics=exact_match").metrics
    assert read_space(["train=100,1e-4"], None).axes[0].values == ["100", "1e-4"]
    assert recipe("recipe=mine.yaml").train.epochs == 3


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("3", "start each entry with"),
        ("[override /adapter:dora]", "space after the colon"),
        ("[override /train: 100]", "in quotes"),
        ("[overide /adapter: dora]", "overide is neither"),
        ("[override hydra/launcher: basic]", "- override /hydra/launcher: basic"),
    ],
)
def test_a_slip_in_a_defaults_list_names_its_file_and_cause(entry, cause):
    save({"mine.yaml": f"defaults: {entry}\n"})
    message = refusal("recipe=mine.yaml")
    assert (cause in message, "mine.yaml" in message) == (True, True)


@pytest.mark.parametrize(
    ("text", "seed"),
    [
        ("# Ours, by a@b.\n---\n# @package _global_\nseed: 5\nadapter:\n#  rank: 3\n", 5),
        ("# Nothing yet.\n", 42),
    ],
)
def test_an_option_as_people_type_it(text, seed):
    save({"conf/experiment/mine.yaml": text})
    assert recipe("+experiment=mine") == recipe(f"seed={seed}")


def test_a_recipe_can_choose_hydras_sweeper():
    save({"mine.yaml": "defaults:\n  - override /hydra/sweeper: basic\n"})
    assert compose(["recipe=mine.yaml"]).hydra.sweeper._target_.endswith(".BasicSweeper")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("data.limit", None),
        ("strict", None),
        ("teacher", None),
        ("train.gamma_rays", None),
        ("data.prefix", None),
        ("kind", None),
        ("train.epoch", "train.epochs"),
        ("trian.epochs", "train.epochs"),
        ("adaptor.kind", "adapter.kind"),
        ("train.lerning_rte", "train.learning_rate"),
        ("train.rate", "train.learning_rate"),
        ("rank", "adapter.rank"),
    ],
)
def test_a_key_is_suggested_only_if_it_is_likely(key, meant):
    message = refusal(f"{key}=1")
    assert f"Did you mean {meant}?" in message if meant else "Did you mean" not in message


def test_cfg_prints_each_trial_of_a_sweep(cli):
    arguments = ["-m", "adapter=glob(*ora)", "seed=1,2", "--cfg", "job"]
    trials = list(yaml.safe_load_all(cli(*arguments).out))
    expected = [(True, 1), (True, 2), (False, 1), (False, 2)]
    assert [(trial["adapter"]["dora"], trial["seed"]) for trial in trials] == expected
    assert cli(*arguments, "--json").json == trials
    assert "matches no option" in cli("-m", "adapter=glob(x*)").err


def test_hydras_own_ways_to_sweep_see_the_command_lines_values(cli):
    save({"mine.yaml": "vars: {seeds: '1,2'}\nhydra: {sweeper: {params: {seed: '${vars.seeds}'}}}"})
    assert read_space(["recipe=mine.yaml", "vars.seeds='3,4'"], None).axes[0].values == ["3", "4"]
    assert "own sweeper" in cli("recipe=snip_sweep", "hydra/sweeper=basic", "-m").err
    assert "takes one value" in cli("-m", "hydra.job.name=a,b").err
