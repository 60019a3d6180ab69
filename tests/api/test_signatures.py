"""Pins the public API, so that a change to a parameter or to a result's field is deliberate."""

import dataclasses
import inspect
import operator
import pkgutil
import subprocess
import sys

import pytest

import runner
from runner import api
from runner.cli.parsing import COMMANDS

FUNCTIONS = {
    "answer": (
        "run, prompt, options=None, *, compare=False, on_text=None, output_dir='outputs', "
        "trust_code=False"
    ),
    "answer_file": (
        "run, file, options=None, *, column=None, out=None, compare=False, on_answer=None, "
        "output_dir='outputs', trust_code=False"
    ),
    "chat": ("run, options=None, *, compare=False, output_dir='outputs', trust_code=False"),
    "check": (
        "recipe=None, overrides=(), *, data=None, eval_data=None, multirun=False, on=None, "
        "trust_code=False, config_dir=None"
    ),
    "clean": ("run=None, *, dry_run=False, output_dir='outputs'"),
    "compose": ("recipe=None, overrides=(), *, config_dir=None"),
    "diff": ("run, other, *, output_dir='outputs'"),
    "disk_usage": ("output_dir='outputs'"),
    "evaluate": (
        "run, overrides=(), *, data=None, eval_data=None, metrics=None, predictions=False, "
        "exact_match=False, base=True, endpoint=None, out=None, output_dir='outputs', "
        "trust_code=False"
    ),
    "export": ("run, *, quantize=None, llama_cpp=None, output_dir='outputs', trust_code=False"),
    "forecast": (
        "run, data, *, column=None, names=None, horizon=None, samples=32, seed=0, backtest=None, "
        "every=None, out=None, plot=None, output_dir='outputs', trust_code=False"
    ),
    "generate": (
        "run, prompts, *, max_new_tokens=None, temperature=None, top_p=None, top_k=None, "
        "repetition_penalty=None, seed=None, system=None, tools=None, images=None, column=None, "
        "any_answer=False, overrides=(), endpoint=None, output_dir='outputs', trust_code=False"
    ),
    "init": ("name, overrides=(), *, config_dir=None"),
    "load": ("run, output_dir='outputs', *, trust_code=False"),
    "merge": ("run, *, output_dir='outputs', trust_code=False"),
    "preview": (
        "recipe=None, overrides=(), *, rows=3, held_out=False, data=None, eval_data=None, "
        "trust_code=False, config_dir=None"
    ),
    "recipe_keys": (""),
    "recipe_schema": (""),
    "recipes": ("*, config_dir=None"),
    "report": (
        "run, overrides=(), *, data=None, out=None, metric='auto', table=None, "
        "output_dir='outputs', trust_code=False"
    ),
    "rm": ("run, *, dry_run=False, output_dir='outputs'"),
    "run": (
        "recipe=None, overrides=(), *, data=None, eval_data=None, fresh=False, trust_code=False, "
        "config_dir=None"
    ),
    "runs": ("name=None, *, sort=None, output_dir='outputs'"),
    "serve": (
        "run, overrides=(), *, host='127.0.0.1', port=8000, api_key=None, any_answer=False, "
        "on_ready=None, output_dir='outputs', trust_code=False"
    ),
    "sweep": (
        "recipe=None, overrides=(), *, data=None, eval_data=None, fresh=False, trust_code=False, "
        "config_dir=None"
    ),
    "train": (
        "recipe=None, overrides=(), *, multirun=False, fresh=False, trust_code=False, "
        "config_dir=None, command_line=None"
    ),
    "Chat.say": ("self, text, on_text=None"),
}
CLASSES = {
    "Answer": ("prompt reply base_reply is_chat as_json"),
    "Backtest": (
        "mean_absolute_error last_value_error seasonal_error band_coverage season values_trained_on"
    ),
    "Catalog": ("recipes options as_json"),
    "Chat": ("forget say"),
    "Check": (
        "id objective status data train_examples eval_examples train_tokens eval_tokens "
        "trained_tokens trained_percent lengths duplicates overlap prompt_overlap files_left_out "
        "metrics choices schema also_eval steps epochs base_parameters trainable_parameters "
        "trainable_by_target adapted not_adapted untrained_tokens device precision padded_because "
        "torch_compiled not_compiled_because "
        "estimated_peak_memory_mb available_memory_mb fits to_save_memory can_fit memory_mb "
        "tokens_per_pass gradient_checkpointing attention disk_mb callbacks "
        "pending code on as_json"
    ),
    "CheckedSet": ("rows overlap losses metrics"),
    "ComposedRecipe": ("recipe variables hydra as_json of"),
    "Deletion": ("items deleted output_dir as_json bytes delete"),
    "Diff": ("runs settings data other scores as_json"),
    "Evaluation": ("runs bases rows verdicts as_json predictions scores"),
    "Export": ("run path modelfile bytes quantize grammar schema as_json"),
    "Forecast": ("source series dates forecast low high backtest as_json"),
    "GenerationOptions": (
        "max_new_tokens temperature top_p top_k repetition_penalty seed system tools images "
        "any_answer overrides endpoint prompting hardware found_images tool_file"
    ),
    "ListedRun": ("run summary disk_bytes settings as_json"),
    "Merge": ("run path is_new max_difference has_checksums as_json"),
    "NewRecipe": ("name path as_json"),
    "PreviewRow": ("source input_ids labels rejected as_json spans trained_tokens"),
    "Report": ("path runs verdict notes confirmed table as_json"),
    "ScoreDiff": ("values intervals p_value verdict"),
    "Scores": ("id name examples scores intervals p_values predictions no_interval_because"),
    "Server": ("url model stop as_json"),
    "Sweep": ("winner runs trials verdict folder has_failures ranking as_json confirmed report"),
    "Training": ("recipe run sweep"),
}
# These classes also serve the runner itself, so only their documented attributes are pinned.
SHARED_CLASSES = {
    "SweepCheck": "steps sweep swept trials total_steps",
    "Reply": "text content reasoning tool_calls",
    "Run": "id path summary metrics model_dir adapter_dir",
    "Summary": "id name path status steps scores initial_scores intervals",
}


def parameters_of(function):
    """Returns a function's signature as text, without its annotations."""
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(plain))[1:-1]


def attributes_of(kind):
    """Returns the names of a class's public fields in order, and then of its other members."""
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    members = sorted(name for name in vars(kind) if name not in fields)
    return " ".join(name for name in [*fields, *members] if not name.startswith("_"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_parameters(name):
    assert parameters_of(operator.attrgetter(name)(api)) == FUNCTIONS[name]


@pytest.mark.parametrize("name", CLASSES)
def test_a_result_keeps_its_fields(name):
    assert attributes_of(getattr(api, name)) == CLASSES[name]


@pytest.mark.parametrize("name", SHARED_CLASSES)
def test_a_shared_class_keeps_its_documented_attributes(name):
    kind = getattr(api, name)
    attributes = {*attributes_of(kind).split(), *getattr(kind, "model_fields", ())}
    assert set(SHARED_CLASSES[name].split()) <= attributes


def test_every_public_name_is_pinned_and_no_module_hides_one():
    assert {name.split(".")[0] for name in [*FUNCTIONS, *CLASSES, *SHARED_CLASSES]} == {
        *api.__all__
    }
    assert not {module.name for module in pkgutil.iter_modules(api.__path__)} & {*api.__all__}


def test_every_command_has_a_function():
    assert {"evaluate" if name == "eval" else name for name in COMMANDS} <= FUNCTIONS.keys()


def test_the_main_functions_are_reached_from_the_package():
    for name in ("run", "sweep", "evaluate", "generate", "load"):
        assert getattr(runner, name) is getattr(api, name)
        assert name in dir(runner)
    assert not hasattr(runner, "rm")


def test_importing_is_light_and_the_api_needs_no_command_line():
    script = """
import sys
import runner
assert runner.errors.UserError
assert not {"hydra", "numpy", "pydantic"} & sys.modules.keys()
for name in filter(str.islower, runner.api.__all__):
    getattr(runner.api, name)
assert not {"runner.cli", "torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
