from dataclasses import replace

import pytest

from runner import inspection
from runner.config.compose import compose
from runner.model.compile_choice import reason_not_to_compile

TOO_SHORT = "the run is too short to repay it"


@pytest.mark.parametrize(
    ("tokens", "hardware", "reason"),
    [
        (3e6, {}, None),
        (2e6, {}, TOO_SHORT),
        (3e6, {"devices": 2}, TOO_SHORT),
        (1e4, {"compile": True}, None),
        (3e6, {"compile": False}, "hardware.compile is false"),
        (3e6, {"device": "cpu"}, "the device is not a CUDA GPU"),
        (3e6, {"compile": True, "backend": "unsloth"}, "Unsloth has its own kernels"),
    ],
)
def test_an_8b_is_compiled_from_2_5_million_tokens_a_device(here, basics, tokens, hardware, reason):
    plan, _ = inspection.plan_ahead(compose(basics).recipe)
    epochs = tokens / plan.data.train.lengths().sum()
    plan.batches.steps = round(epochs * plan.batches.steps_per_epoch)
    on_a_card = plan.recipe.hardware.model_copy(update={"device": "cuda"} | hardware)
    resolved = replace(plan.resolved, recipe=plan.recipe.model_copy(update={"hardware": on_a_card}))
    assert reason_not_to_compile(replace(plan, resolved=resolved, base_parameters=8e9)) == reason


def test_check_says_whether_the_run_is_compiled(cli, basics):
    assert "no, as the device is not a CUDA GPU" in cli("check", *basics).out
    assert cli("check", *basics, "hardware.compile=on", "--json").json["torch_compiled"] is True
    assert "should be auto, true or false" in cli("check", *basics, "hardware.compile=1").err
