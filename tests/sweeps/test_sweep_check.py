"""`check` on a sweep gives the trials and the steps that the sweep then takes."""

import pytest

from runner import api

from support.config_files import save

RATES = "train.learning_rate=1e-4,1e-3,3e-3,1e-2"


def test_a_grid_has_the_steps_of_all_its_distinct_trials(cli, basics):
    swept = [
        "train.max_steps=2,5",
        "adapter.rank=2,64",
        "adapter=lora,dora",
        "tracker=none,trackio",
    ]
    fixed = [each for each in basics if not each.startswith(("train.max_steps", "tracker"))]
    shown = cli("check", "-m", *fixed, *swept, "--json").json
    assert (shown["trials"], shown["total_steps"], shown["steps"]) == (8, 28, 2)
    assert shown["swept"]["adapter"] == ["lora", "dora"]


def test_a_recipe_that_sweeps_needs_no_flag_and_every_trial_is_checked(cli, basics):
    save({"mine.yaml": "sweep:\n  over:\n    seed: [1, 2, 3]\n"})
    shown = cli("check", "recipe=mine.yaml", *basics).out.split()
    assert (shown[shown.index("Trials") + 1], shown[shown.index("Total") + 2]) == ("3", "18")
    refused = cli("check", "-m", *basics, "adapter.targets=q_proj,absent")
    assert (refused.status, "absent" in refused.err) == (2, True)
    assert "adapter.rank=0:" in cli("check", "-m", *basics, "adapter.rank=2,0").err


def test_what_all_trials_have_to_say_is_said_once(cli, basics, models):
    fallback = f"model.source=[./absent,{models('llama')}]"
    checked = cli("check", "-m", fallback, *basics[1:], "seed=1,2,3")
    assert checked.err.count("Base model:") == 1


def test_hydras_mode_stands_for_the_flag(basics):
    assert api.check(None, [*basics, "hydra.mode=MULTIRUN", "seed=1,2"]).trials == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        [RATES, "sweep=halving", "sweep.rungs=[0.2,0.5]", "sweep.reduction=2"],
        [RATES, "seed=1,2", "sweep=halving", "sweep.try_higher_rate=false"],
        ["sweep=tpe", "sweep.trials=3", "train.learning_rate=interval(1e-4,1e-2)"],
        ["sweep=auto", "sweep.budget=2"],
        [RATES, "sweep=halving", "sweep.confirm=1"],
    ],
)
def test_a_search_takes_no_more_steps_than_check_says(basics, settings):
    overrides = [*basics, "train.max_steps=20", "merge=false", *settings]
    if "sweep=auto" not in settings:
        overrides.remove("train.learning_rate=1e-2")
    planned = api.check(None, overrides, multirun=True)
    trials = api.sweep(None, overrides).trials
    taken = sum(trial.steps for trial in trials)
    assert planned.trials in (None, len(trials))
    assert planned.total_steps / 2 < taken <= planned.total_steps
    if "sweep.try_higher_rate=false" in settings:
        assert taken == planned.total_steps
