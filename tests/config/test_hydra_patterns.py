"""The patterns of Hydra's tutorial give the values that plain `hydra.compose` gives."""

from pathlib import Path

import pytest
from hydra.errors import HydraException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.config.schema import Recipe
from runner.errors import UserError

from support.config_files import plain_folder, plain_hydra, save

GROUPS = """
  - model: smollm2
  - data: instructions
  - objective: sft
  - adapter: lora
  - hardware: cpu
  - trainer: hf
  - optimizer: adamw
  - tracker: none
  - sweep: grid
  - train: fast
"""
VALUES = """
name: team
seed: 1
train: {max_steps: 11, batch_size: 2}
optimizer: {betas: [0.8, 0.9]}
vars: {rate: 1e-3, size: 4, nested: {a: 1, b: [1, 2, {c: 3}]}}
"""
FILES = {
    "conf/config.yaml": f"defaults:{GROUPS}  - _self_{VALUES}",
    "conf/self_first.yaml": f"defaults:\n  - _self_{GROUPS}{VALUES}",
    "conf/undecided.yaml": f"defaults:{GROUPS.replace('lora', '???')}  - _self_{VALUES}",
    "conf/child.yaml": "defaults: [config, _self_, override adapter: big]\nseed: 2\n",
    "conf/specialized.yaml": (
        f"defaults:{GROUPS}  - optional tuned: ${{model}}_${{adapter}}\n  - _self_{VALUES}"
    ),
    "conf/packages.yaml": (
        f"defaults:{GROUPS}  - source@data.train: faq\n  - source@data.eval: tickets\n"
        f"  - _self_{VALUES}"
    ),
    "conf/searching.yaml": (
        f"defaults:{GROUPS}  - _self_{VALUES}hydra:\n  searchpath: [file://team_conf]\n"
    ),
    "conf/train/fast.yaml": "max_steps: 5\nlearning_rate: ${vars.rate}\n",
    "conf/train/slow.yaml": "defaults:\n  - decay: gentle\nmax_steps: 500\n",
    "conf/train/decay/gentle.yaml": "# @package train\nschedule: cosine\nfloor_ratio: 0.5\n",
    "conf/train/decay/steep.yaml": "# @package train\nschedule: linear\n",
    "conf/adapter/big.yaml": "defaults: [lora, _self_]\nrank: 64\nalpha: ${.rank}\n",
    "conf/adapter/borrowed.yaml": "defaults:\n  - /templates/wide@_here_\nrank: 2\n",
    "conf/templates/wide.yaml": "kind: lora\ntargets: all-linear\nrank: 32\n",
    "conf/experiment/long.yaml": (
        "# @package _global_\ndefaults:\n  - override /train: slow\n  - override /adapter: big\n"
        "seed: 7\nadapter: {dropout: 0.1}\n"
    ),
    "conf/experiment/team/short.yaml": "# @package _global_\ntrain: {max_steps: 1}\n",
    "conf/tuned/smollm2_big.yaml": "# @package _global_\nadapter: {dropout: 0.2}\n",
    "conf/source/faq.yaml": "path: faq.jsonl\n",
    "conf/source/tickets.yaml": "path: tickets.csv\ndelimiter: ';'\n",
    "conf/data/also_eval/faq.yaml": "faq: faq.jsonl\n",
    "conf/data/also_eval/news.yaml": "news: news.jsonl\n",
    "team_conf/adapter/theirs.yaml": "kind: lora\nrank: 3\n",
}
PATTERNS = {
    "a config file": ("config", []),
    "overriding a value": ("config", ["seed=5", "train.batch_size=8"]),
    "adding a value": ("config", ["+train.warmup_ratio=0.1", "++seed=3", "++merge=false"]),
    "deleting a value": ("config", ["~train.batch_size", "~seed=1"]),
    "an item of a list": ("config", ["optimizer.betas.1=0.95", "vars.nested.b.2.c=4"]),
    "merging a dict": ("config", ["train={batch_size:4}", "+vars.nested={d:1}"]),
    "interpolation": ("config", ["vars.rate=5e-4", "name='r${vars.size}_${train.max_steps}'"]),
    "a resolver": ("config", ["name=${oc.select:vars.absent,fallback}"]),
    "choosing an option": ("config", ["optimizer=adamw_8bit", "train=slow"]),
    "a nested group": ("config", ["train=slow", "train/decay=steep"]),
    "deleting an option": ("config", ["~hardware", "~train=fast"]),
    "the primary config first": ("self_first", []),
    "the primary config last": ("config", ["train=slow"]),
    "a mandatory choice": ("undecided", ["adapter=big"]),
    "extending a primary config": ("child", []),
    "an experiment": ("config", ["+experiment=long"]),
    "an experiment and an option": ("config", ["+experiment=long", "train=fast", "seed=8"]),
    "an experiment in a subfolder": ("config", ["+experiment=team/short"]),
    "extending an option": ("config", ["adapter=big"]),
    "extending from another group": ("config", ["adapter=borrowed"]),
    "selecting several": ("config", ["+data/also_eval=[faq,news]"]),
    "selecting several of a section": ("config", ["adapter=[big,dora]"]),
    "specializing": ("specialized", ["adapter=big"]),
    "specializing without a file": ("specialized", []),
    "packages": ("packages", []),
    "choosing for a package": ("packages", ["source@data.eval=faq"]),
    "adding for a package": ("config", ["+source@data.eval=tickets"]),
    "a search path in the config": ("searching", ["adapter=theirs"]),
    "a search path as an override": ("config", ["hydra.searchpath=[team_conf]", "adapter=theirs"]),
}
MISTAKES = [
    ("config", ["adapter=absent"]),
    ("config", ["+experiment=absent"]),
    ("config", ["~seed=2"]),
    ("config", ["~train=slow"]),
    ("config", ["~vars.absent"]),
    ("config", ["+seed=2"]),
    ("config", ["vars.absent=1"]),
    ("config", ["optimizer.betas.2=0.5"]),
    ("config", ["hydra.absent=1"]),
    ("config", ["absent@data.eval=faq"]),
    ("undecided", []),
    ("absent", []),
]


@pytest.fixture
def folder(here):
    save(FILES)
    return plain_folder()


def ours(config_name, overrides):
    return compose([f"hydra.job.config_name={config_name}", *overrides])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_composes_as_in_plain_hydra(folder, pattern):
    composed = ours(*PATTERNS[pattern])
    assert composed.uninterpolated == plain_hydra(folder, *PATTERNS[pattern], resolve=False)
    expected = plain_hydra(folder, *PATTERNS[pattern])
    assert composed.variables == expected.pop("vars")
    assert composed.recipe == Recipe.model_validate(expected)


@pytest.mark.parametrize(("config_name", "overrides"), MISTAKES)
def test_what_plain_hydra_refuses_is_refused(folder, config_name, overrides):
    with pytest.raises(HydraException):
        plain_hydra(folder, config_name, overrides)
    with pytest.raises(UserError):
        ours(config_name, overrides)


def test_a_recipe_is_an_experiment_that_options_on_the_command_line_win_over(folder):
    text = Path("conf/experiment/long.yaml").read_text() + "train: {max_steps: 9}\n"
    save({"recipes/long.yaml": text + "vars: {rate: 1e-3}\n"})
    save({"plain/recipe/long.yaml": Path("recipes/long.yaml").read_text()})
    expected = plain_hydra(folder, "recipe_runner", ["recipe=long"], resolve=False)
    assert compose(["recipe=long"]).uninterpolated == expected | {"name": "long"}
    swapped = ["recipe=long", "train=fast"]
    assert plain_hydra(folder, "recipe_runner", swapped)["train"]["max_steps"] == 9
    assert compose(swapped).recipe.train.max_steps == 5


SCALARS = st.sampled_from(
    ["1", "-2", "0.5", "1e-3", "1_000", "inf", "true", "False", "null", "word", "a b", "a/b:c", "",
     "'1'", '"x,y"', "a\\,b", "${seed}", "'${seed}-x'", "int(2.5)", "str(3)", "float('4')"]
)  # fmt: skip
VALUES_IN_GRAMMAR = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner.filter(bool), max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.dictionaries(st.sampled_from("abcd"), inner.filter(bool), max_size=2).map(
            lambda items: "{" + ",".join(f"{key}:{item}" for key, item in items.items()) + "}"
        )
    ),
    max_leaves=4,
)
FREE_KEYS = ["size", "nested", "nested.a", "nested.b", "nested.b.0", "nested.b.2.c", "new", "new.x"]
TYPED_KEYS = ["seed", "train.batch_size", "train.log_every", "adapter.rank"]
SIGNS = st.sampled_from(["", "", "+", "++"])
OVERRIDES = st.one_of(
    st.builds("{}vars.{}={}".format, SIGNS, st.sampled_from(FREE_KEYS), VALUES_IN_GRAMMAR),
    st.builds("{}{}={}".format, SIGNS, st.sampled_from(TYPED_KEYS), st.integers(1, 9)),
    st.builds("~vars.{}".format, st.sampled_from(["size", "nested.a", "nested", "new"])),
    st.builds(
        "~{}={}".format, st.sampled_from(["vars.size", "train.batch_size"]), st.integers(2, 4)
    ),
    st.builds("optimizer.betas.{}=0.5".format, st.integers(0, 2)),
    st.sampled_from(["adapter=big", "adapter=dora", "train=slow", "+experiment=long", "~hardware"]),
)
# Where plain Hydra gives one of these errors, the runner is documented to be more lenient.
LENIENT = ("To append to your config use", "Error merging override", "appears more than once")


@pytest.mark.parametrize("examples", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_random_overrides_compose_as_in_plain_hydra(folder, examples):
    @settings(max_examples=examples, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(OVERRIDES, min_size=1, max_size=4, unique=True))
    def composes_alike(overrides):
        try:
            expected = plain_hydra(folder, "config", overrides, resolve=False)
        except HydraException as error:
            if not any(phrase in str(error) for phrase in LENIENT):
                with pytest.raises(UserError):
                    ours("config", overrides)
        else:
            assert ours("config", overrides).uninterpolated == expected

    composes_alike()
