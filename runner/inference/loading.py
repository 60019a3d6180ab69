"""A finished run's model, or its base, ready to use on this machine."""

import shlex
from dataclasses import dataclass
from typing import Any

import runner.preload  # noqa: F401
from runner.config.machine import resolve_hardware
from runner.config.schema import Hardware, Recipe
from runner.console import log
from runner.errors import UserError
from runner.model import base, export, runtime
from runner.model.generation import Writer
from runner.model.tokenizer import load_pretrained
from runner.runs import hub
from runner.runs.folder import Run
from runner.runs.precision import settle_precision


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    hardware: Hardware
    chat: bool

    @property
    def writer(self) -> Writer:
        return Writer(self.model, self.tokenizer, self.chat)


def _hardware_for(recipe: Recipe) -> Hardware:
    """As the run was trained, as far as this machine allows: it then fits where it was trained."""
    trained = recipe.hardware
    precision = "fp32" if trained.precision == "fp32" else "auto"
    wanted = Hardware(precision=precision, quantization=trained.quantization)  # type: ignore[arg-type]
    here = resolve_hardware(recipe.replace(hardware=wanted).replace("tracker", kind="none"))
    if trained.precision == "fp16" and here.hardware.device != "cpu":
        return here.replace("hardware", precision="fp16").hardware
    return settle_precision(here).hardware


def _prepare(run: Run) -> tuple[Hardware, Any, bool]:
    summary, recipe = run.summary, run.recipe
    if summary.status != "finished":
        command = shlex.join(["python", "-m", "runner", f"recipe={run.path}"])
        raise UserError(f"Run {summary.id} is {summary.status}. To finish it:\n  {command}")
    folder = run.model_dir if run.model_dir.is_dir() else run.adapter_dir
    if run.model_dir.is_dir():  # It has the base's config, and the base may be gone.
        recipe = recipe.replace(model=export.folder_settings(folder, recipe))
    chat = bool(summary.data and summary.data.template)
    runtime.release_memory()  # What an earlier model held on the device.
    return _hardware_for(recipe), export.load_tokenizer(folder, recipe), chat


def _takes_merged(run: Run) -> bool:
    """A 4-bit run was trained on its base in 4 bits, which rounding `model/` does not give."""
    if not run.model_dir.is_dir() or run.recipe.hardware.quantization == "none":
        return run.model_dir.is_dir()
    if run.adapter_dir.is_dir() and hub.has_weights(run.recipe.model):
        return False
    log.warning("The base or the adapter is not on disk, so model/ is rounded to 4 bits instead.")
    return True


def load_trained(run: Run) -> Loaded:
    (hardware, tokenizer, chat), recipe = _prepare(run), run.recipe
    dtype, merged = runtime.DTYPES[hardware.precision], _takes_merged(run)
    settings = export.folder_settings(run.model_dir, recipe) if merged else recipe.model
    with runtime.configured(hardware):
        model = base.load_on_device(settings, dtype, hardware)
        if not merged:
            model = export.attach_adapter(model, run.adapter_dir, len(tokenizer))
    return Loaded(model.eval(), tokenizer, hardware, chat)


def load_base(run: Run) -> Loaded:
    """With its own tokens, and the run's template, so that both get the same prompt."""
    (hardware, trained, chat), settings = _prepare(run), run.recipe.model
    if not settings.source:
        raise UserError(f"{run.path} was trained from scratch, so it has no base model.")
    with runtime.configured(hardware):
        tokenizer = load_pretrained(settings.source[0], settings)
        model = base.load_on_device(settings, runtime.DTYPES[hardware.precision], hardware)
    tokenizer.chat_template = trained.chat_template
    return Loaded(model.eval(), tokenizer, hardware, chat)
