"""Loads a finished run's model, its base or any other model, for inference on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from runner.config import migrations
from runner.config.input_files import template_setting
from runner.config.machine import resolve_hardware
from runner.config.model_settings import NO_SHARDED_4_BITS
from runner.config.schema import Data, Hardware, Model, Recipe
from runner.data.rows.row import Message
from runner.data.templates import CLOCK, choose_template, set_template
from runner.distributed.ranks import idle_sharding_notice, is_sharded
from runner.distributed.tensors import Tensors
from runner.errors import UserError
from runner.model import base, embeddings, runtime
from runner.model.sharded_loading import Complete, Source, load_for_rank_zero
from runner.model.tensor_files import TensorFile
from runner.model.tokenizer import load_pretrained
from runner.model.traits import CausalLM, without_adapter_wrapper
from runner.model.vision import attach_vision
from runner.model.weights import parameters_in, set_weights
from runner.runs import hub, trust
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.runs.identity import library_versions
from runner.runs.pinning import settle_precision
from runner.runs.prompted_model import PromptedModel
from runner.system.console import log, warn_once


@dataclass(frozen=True)
class LoadedModel:
    """A model with its tokenizer and hardware settings, as generation and scoring need them."""

    model: CausalLM
    tokenizer: PreTrainedTokenizerFast
    hardware: Hardware
    chat: bool
    """Whether prompts are conversations for the chat template, and not plain text to continue."""
    stamp: Any = None
    """A cache key for the model's outputs, which changes whenever those outputs could change."""
    shots: Sequence[Message] = ()
    """The turns of the few-shot examples that go before each prompt."""
    reasoning: str = "auto"
    """The `data.reasoning` of training, by which earlier answers' reasoning goes into a prompt."""


def load_tokenizer(folder: Path, recipe: Recipe) -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)


def folder_settings(folder: Path, recipe: Recipe) -> Model:
    """Returns `model` settings that load from `folder`, with the recipe's `trust_remote_code`."""
    return Model(source=[str(folder)], trust_remote_code=recipe.model.trust_remote_code)


def attach_adapter(model: CausalLM, folder: Path, vocabulary_size: int) -> CausalLM:
    """Loads the adapter saved in `folder` onto its base model, as a user of plain PEFT would."""
    embeddings.grow(model, vocabulary_size)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(model, folder, torch_device="cpu")


def trained_without_tower(run: Run) -> bool:
    """Returns whether the run was trained with a multimodal base loaded without its vision tower.

    Only an early release of the runner trained that way. The weights of such a run fit the base
    only if it is loaded without the tower again.
    """
    if run.identity is None and "text_config" in hub.config_of(run.recipe.model):
        raise UserError(f"Without its identity.json, it is not known how to load {run.path}.")
    return migrations.lacks_vision_tower(run.identity or {})


@contextmanager
def blank_generation_config(model: CausalLM) -> Iterator[None]:
    """Replaces the model's generation config with an empty one inside the block.

    The base model's decoding settings then neither affect `generate` nor are validated on saving.
    """
    inner = without_adapter_wrapper(model)
    original = inner.generation_config
    inner.generation_config = GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = original


def hardware_for(recipe: Recipe, chosen: dict[str, Any] | None = None) -> Hardware:
    """Returns the hardware settings with which to load a finished run on this machine.

    The run's precision and quantization are kept where possible, so that it answers as it did when
    it was scored. `chosen` holds the user's overrides of `hardware` keys, which take precedence.
    """
    trained_on = recipe.hardware
    overrides = chosen or {}

    def resolved_with(**settings: Any) -> Recipe:
        fields = {"quantization": trained_on.quantization} | settings | overrides
        wanted = recipe.replace(hardware=Hardware.model_validate(fields))
        if wanted.hardware.sharding != "none" and wanted.hardware.quantization != "none":
            raise UserError(f"hardware.quantization: {NO_SHARDED_4_BITS}.")
        return resolve_hardware(wanted.replace("tracker", kind="none"))

    resolved = resolved_with()
    if _keeps_precision(trained_on, resolved.hardware.device):
        resolved = resolved_with(precision=trained_on.precision)
    return settle_precision(resolved).hardware


def _keeps_precision(trained_on: Hardware, device: str) -> bool:
    """Returns whether a finished run is loaded on `device` in the precision it was trained in.

    If not, it is loaded as with `hardware.precision=auto`.
    """
    if trained_on.precision == "fp16":
        return device != "cpu"
    if trained_on.precision == "bf16":
        # A CPU runs bf16 slowly, so it does that only for a run that was trained on a CPU. On CUDA,
        # `auto` picks bf16 if the card has it.
        return device == trained_on.device and device != "cuda"
    return trained_on.precision == "fp32"


def _stamp(settings: Model, hardware: Hardware, *more_folders: Path) -> list[Any]:
    """Returns a cache key for a model's outputs: its settings, files, hardware and libraries."""
    machine = hardware.model_dump(include={"device", "precision", "quantization"})
    files = hub.file_stamps(settings, *more_folders)
    return [settings.model_dump(), files, machine, library_versions()]


def _prepare_to_load(
    run: Run, hardware: Hardware | None
) -> tuple[Hardware, PreTrainedTokenizerFast]:
    """Checks that the run is finished and that the user allows any custom code that it needs.

    Returns the hardware settings to load it with, and its tokenizer.
    """
    run.require_finished()
    recipe = run.recipe
    folder = run.model_dir if run.model_dir.is_dir() else run.adapter_dir
    trust.require_for_loading(run, folder)
    if run.model_dir.is_dir():  # model/ has a copy of the base's config, and the base may be gone.
        recipe = recipe.replace(model=folder_settings(folder, recipe))
    runtime.release_memory()  # An earlier model may have left memory reserved on the device.
    with base.as_config_error(str(folder)):
        tokenizer = load_tokenizer(folder, recipe)
    return hardware or hardware_for(recipe), tokenizer


def _prefers_model_dir(run: Run) -> bool:
    """Returns whether to load the run's `model/` folder, and not its adapter on the base model.

    Only the 4-bit base with the adapter reproduces a 4-bit run exactly, so such a run is loaded
    from `model/` only if its base or its adapter is not on disk.
    """
    if not run.model_dir.is_dir():
        return False
    if run.recipe.hardware.quantization == "none":
        return True
    if run.adapter_dir.is_dir() and hub.has_weights(run.recipe.model):
        return False
    log.warning("The base or the adapter is not on disk, so model/ is rounded to 4 bits instead.")
    return True


def _as_it_is(model: CausalLM) -> CausalLM:
    return model


def _load(recipe: Recipe, source: Source, hardware: Hardware, weights: Tensors) -> CausalLM:
    """Loads a model on this process's device, or sharded over all ranks for this one to call."""
    if notice := idle_sharding_notice(hardware):
        warn_once(notice)
    with runtime.configured(hardware):
        if is_sharded(hardware):
            model = load_for_rank_zero(source, hardware, cache_of(recipe), weights)
            return attach_vision(model, source.settings, hardware)
        model = base.load_on_device(source.settings, source.dtype, hardware, source.text_only)
        model = source.complete(model)
    set_weights(parameters_in(model, weights), weights)
    return attach_vision(model, source.settings, hardware)


def load_trained(
    run: Run, hardware: Hardware | None = None, merged: bool = True, weights: Path | None = None
) -> LoadedModel:
    """Loads a finished run's trained model for inference.

    With `merged=False`, the weights are as they were in training: the adapter on its base model,
    or a fully fine-tuned model in float32. `weights` is a file of values for its trained weights.
    """
    hardware, tokenizer = _prepare_to_load(run, hardware)
    is_chat = run.is_chat
    recipe = run.recipe
    is_full_fine_tune = recipe.adapter.kind == "none"
    dtype = runtime.DTYPES["fp32" if is_full_fine_tune and not merged else hardware.precision]
    from_model_dir = _prefers_model_dir(run) and (merged or is_full_fine_tune)
    if from_model_dir:
        settings = folder_settings(run.model_dir, recipe)
    else:
        trust.require_base(run, run.adapter_dir)
        settings = recipe.model
    complete: Complete = _as_it_is
    if not from_model_dir:
        complete = partial(attach_adapter, folder=run.adapter_dir, vocabulary_size=len(tokenizer))
    source = Source(settings, None, dtype, complete, trained_without_tower(run))
    model = _load(recipe, source, hardware, TensorFile(weights) if weights else {})
    adapter_folders = [] if from_model_dir else [run.adapter_dir]
    stamp = _stamp(settings, hardware, *adapter_folders)
    return LoadedModel(
        model.eval(), tokenizer, hardware, is_chat, stamp, reasoning=recipe.data.reasoning
    )


def load_base(run: Run, hardware: Hardware | None = None) -> LoadedModel:
    """Loads the base model that a finished run started from, for comparison with the trained one.

    The base keeps its own tokenizer but takes the run's chat template, so both get the same prompt.
    """
    hardware, trained_tokenizer = _prepare_to_load(run, hardware)
    is_chat = run.is_chat
    settings = run.recipe.model
    if not settings.source:
        raise UserError(f"{run.path} was trained from scratch, so it has no base model.")
    trust.require_base(run)
    with runtime.configured(hardware):
        tokenizer = load_pretrained(settings.source[0], settings)
    source = Source(settings, None, runtime.DTYPES[hardware.precision], _as_it_is)
    model = _load(run.recipe, source, hardware, {})
    tokenizer.chat_template = trained_tokenizer.chat_template
    stamp, reasoning = _stamp(settings, hardware), run.recipe.data.reasoning
    return LoadedModel(model.eval(), tokenizer, hardware, is_chat, stamp, reasoning=reasoning)


def prompted_tokenizer(
    settings: Model, data: Data | None, needs_template: bool
) -> tuple[PreTrainedTokenizerFast, bool]:
    """Returns the tokenizer of a model that is no run, and whether it now has a chat template.

    A model without one gets the default template if `needs_template`, and else continues text.
    `data` gives the system prompt and the template's settings, which may be another model's.
    """
    (source,) = settings.source or []
    if "text_config" in hub.config_of(settings):
        hub.fetch_processor(source, settings.revision)
    tokenizer = load_pretrained(source, settings, for_images=True)
    if not (tokenizer.chat_template or needs_template):
        return tokenizer, False
    data = data or Data.model_construct(train=[])
    template = str(choose_template(tokenizer, template_setting(data))[1])
    known = {
        name: value
        for name, value in data.template_args.items()
        if name in template or (name == "date" and CLOCK in template)
    }
    for name in data.template_args.keys() - known.keys():
        warn_once(f"data.template_args.{name} is left out, as {source}'s template lacks it.")
    set_template(tokenizer, data.model_copy(update={"template_args": known}))
    return tokenizer, True


def load_prompted(prompted: PromptedModel, hardware: Hardware) -> LoadedModel:
    """Loads a model from the Hub or from a folder, with its own chat template."""
    recipe = prompted.recipe
    runtime.release_memory()
    tokenizer, is_chat = prompted_tokenizer(recipe.model, recipe.data, prompted.needs_template)
    source = Source(recipe.model, None, runtime.DTYPES[hardware.precision], _as_it_is)
    model = _load(recipe, source, hardware, {})
    stamp = _stamp(recipe.model, hardware)
    return LoadedModel(model.eval(), tokenizer, hardware, is_chat, stamp, prompted.shots)


def load_beside(
    settings: Model, tokenizer: PreTrainedTokenizerFast, hardware: Hardware
) -> LoadedModel:
    """Loads a second chat model, such as a judge, and leaves this process set up for the first."""
    disable_progress_bar()
    device_map = {"": runtime.device_of(hardware)}
    model = base.load_weights(settings, runtime.DTYPES[hardware.precision], device_map=device_map)
    return LoadedModel(model.eval(), tokenizer, hardware, chat=True)
