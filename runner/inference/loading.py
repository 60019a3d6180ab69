"""A finished run's model, or its base, ready to use on this machine."""

import shlex
from dataclasses import dataclass
from typing import Any

import runner.preload  # noqa: F401
from runner.config.machine import resolve_hardware
from runner.config.schema import Hardware
from runner.errors import UserError
from runner.model import base, export, runtime
from runner.model.generation import Writer
from runner.model.tokenizer import load_pretrained
from runner.runs.folder import Run


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    hardware: Hardware
    chat: bool

    @property
    def writer(self) -> Writer:
        return Writer(self.model, self.tokenizer, self.chat)


def _prepare(run: Run) -> tuple[Hardware, Any, bool]:
    summary, recipe = run.summary, run.recipe
    if summary.status != "finished":
        command = shlex.join(["python", "-m", "runner", f"recipe={run.path}"])
        raise UserError(f"Run {summary.id} is {summary.status}. To finish it:\n  {command}")
    # A run trained in float32 is used in float32; any other in what suits this machine.
    precision = "fp32" if recipe.hardware.precision == "fp32" else "auto"
    here = recipe.replace(hardware=Hardware(precision=precision)).replace("tracker", kind="none")  # type: ignore[arg-type]
    folder = run.model_dir if run.model_dir.is_dir() else run.adapter_dir
    chat = bool(summary.data and summary.data.template)
    return resolve_hardware(here).hardware, export.load_tokenizer(folder, recipe), chat


def load_trained(run: Run) -> Loaded:
    (hardware, tokenizer, chat), recipe = _prepare(run), run.recipe
    dtype = runtime.DTYPES[hardware.precision]
    with runtime.configured(hardware):
        if run.model_dir.is_dir():
            model = export.load_folder(run.model_dir, recipe, dtype)
        else:
            model = base.load_weights(recipe.model, dtype)
            model = export.attach_adapter(model, run.adapter_dir, len(tokenizer))
    return Loaded(model.to(runtime.device_of(hardware)).eval(), tokenizer, hardware, chat)


def load_base(run: Run) -> Loaded:
    """With its own tokens, and the run's template, so that both get the same prompt."""
    (hardware, trained, chat), settings = _prepare(run), run.recipe.model
    if not settings.source:
        raise UserError(f"{run.path} was trained from scratch, so it has no base model.")
    with runtime.configured(hardware):
        tokenizer = load_pretrained(settings.source[0], settings)
        model = base.load_weights(settings, runtime.DTYPES[hardware.precision])
    tokenizer.chat_template = trained.chat_template
    return Loaded(model.to(runtime.device_of(hardware)).eval(), tokenizer, hardware, chat)
