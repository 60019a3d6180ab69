"""A finished run's model, or its base, ready to use on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from runner.config import migrations
from runner.config.machine import resolve_hardware
from runner.config.schema import Hardware, Model, Recipe
from runner.errors import UserError
from runner.model import base, embeddings, runtime
from runner.model.tokenizer import load_pretrained
from runner.model.traits import CausalLM, without_adapter_wrapper
from runner.runs import hub, trust
from runner.runs.folder import Run
from runner.runs.identity import library_versions
from runner.runs.pinning import settle_precision
from runner.system.console import log


@dataclass(frozen=True)
class LoadedModel:
    model: CausalLM
    tokenizer: PreTrainedTokenizerFast
    hardware: Hardware
    chat: bool
    stamp: Any = None
    """Changes whenever what it would answer may have."""


def load_tokenizer(folder: Path, recipe: Recipe) -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)


def folder_settings(folder: Path, recipe: Recipe) -> Model:
    return Model(source=[str(folder)], trust_remote_code=recipe.model.trust_remote_code)


def attach_adapter(model: CausalLM, folder: Path, vocabulary_size: int) -> CausalLM:
    """Loads a saved adapter onto its base, as a user of plain PEFT would."""
    embeddings.grow(model, vocabulary_size)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(model, folder, torch_device="cpu")


def lacks_tower(run: Run) -> bool:
    """Whether the run's weights are for a multimodal base's language model alone."""
    if run.identity is None and "text_config" in hub.config_of(run.recipe.model):
        raise UserError(f"Without its identity.json, it is not known how to load {run.path}.")
    return migrations.lacks_vision_tower(run.identity or {})


@contextmanager
def blank_generation_config(model: CausalLM) -> Iterator[None]:
    """Inside, the base's decoding settings neither steer generation nor are checked on saving."""
    inner = without_adapter_wrapper(model)
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = own


def hardware_for(recipe: Recipe, chosen: dict[str, Any] | None = None) -> Hardware:
    """The run's own precision and bits where possible, so that it answers as it was scored.

    `chosen` are keys under `hardware` that the user has typed.
    """

    def settled(**settings: Any) -> Recipe:
        wanted = Hardware.model_validate({"quantization": trained.quantization} | settings | typed)
        return resolve_hardware(recipe.replace(hardware=wanted).replace("tracker", kind="none"))

    trained, typed = recipe.hardware, chosen or {}
    here = settled()
    device = here.hardware.device
    possible = {
        "fp32": True,
        "fp16": device != "cpu",
        # A CPU runs bf16 slowly, so it does that only for a run that was trained on one.
        "bf16": device == trained.device != "cuda",
    }
    if possible.get(trained.precision):
        here = settled(precision=trained.precision)
    return settle_precision(here).hardware


def _stamp(settings: Model, hardware: Hardware, *more: Path) -> list[Any]:
    machine = hardware.model_dump(include={"device", "precision", "quantization"})
    return [settings.model_dump(), hub.stamp_of(settings, *more), machine, library_versions()]


def _prepare(run: Run, hardware: Hardware | None) -> tuple[Hardware, Any, bool]:
    run.require_finished()
    recipe, folder = run.recipe, run.model_dir if run.model_dir.is_dir() else run.adapter_dir
    trust.require_for_loading(run, folder)
    if run.model_dir.is_dir():  # It has the base's config, and the base may be gone.
        recipe = recipe.replace(model=folder_settings(folder, recipe))
    runtime.release_memory()  # What an earlier model held on the device.
    with base.as_config_error(str(folder)):
        tokenizer = load_tokenizer(folder, recipe)
    return hardware or hardware_for(recipe), tokenizer, run.is_chat


def _takes_merged(run: Run) -> bool:
    """Whether to load `model/`. For a 4-bit run, only the 4-bit base with its adapter is exact."""
    if not run.model_dir.is_dir() or run.recipe.hardware.quantization == "none":
        return run.model_dir.is_dir()
    if run.adapter_dir.is_dir() and hub.has_weights(run.recipe.model):
        return False
    log.warning("The base or the adapter is not on disk, so model/ is rounded to 4 bits instead.")
    return True


def load_trained(run: Run, hardware: Hardware | None = None, merged: bool = True) -> LoadedModel:
    """Not `merged`, its weights are as in training: an adapter on its base, or all in float32."""
    (hardware, tokenizer, chat), recipe = _prepare(run, hardware), run.recipe
    is_whole_model = recipe.adapter.kind == "none"
    in_float32 = is_whole_model and not merged
    dtype = runtime.DTYPES["fp32" if in_float32 else hardware.precision]
    merged = _takes_merged(run) and (merged or is_whole_model)
    if not merged:
        trust.require_base(run, run.adapter_dir)
    settings = folder_settings(run.model_dir, recipe) if merged else recipe.model
    with runtime.configured(hardware):
        model = base.load_on_device(settings, dtype, hardware, lacks_tower(run))
        if not merged:
            model = attach_adapter(model, run.adapter_dir, len(tokenizer))
    stamp = _stamp(settings, hardware, *[run.adapter_dir] * (not merged))
    return LoadedModel(model.eval(), tokenizer, hardware, chat, stamp)


def load_base(run: Run, hardware: Hardware | None = None) -> LoadedModel:
    """The run's base, with its own tokens but the run's template, so that both get one prompt."""
    (hardware, trained, chat), settings = _prepare(run, hardware), run.recipe.model
    if not settings.source:
        raise UserError(f"{run.path} was trained from scratch, so it has no base model.")
    trust.require_base(run)
    with runtime.configured(hardware):
        tokenizer = load_pretrained(settings.source[0], settings)
        model = base.load_on_device(settings, runtime.DTYPES[hardware.precision], hardware)
    tokenizer.chat_template = trained.chat_template
    return LoadedModel(model.eval(), tokenizer, hardware, chat, _stamp(settings, hardware))
