"""Which layers an adapter changes, found by walking the language model."""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lokr, Lora
from runner.config.schema import Recipe
from runner.errors import UserError, did_you_mean
from runner.model.embeddings import is_tied, name_of
from runner.model.traits import expert_weights, language_modules

_LINEAR = (torch.nn.Linear, Conv1D)
# What dense models call the matrices that stacked experts hold as one.
_PARTS_OF = {"gate_up_proj": {"gate_proj", "up_proj", "w1", "w3"}, "down_proj": {"w2"}}


@dataclass(frozen=True)
class Targets:
    names: list[str]
    """Endings of layers' names, as PEFT takes them."""
    excluded: str | None
    """A pattern for the modules that have such a name and are not meant, as in a vision tower."""
    experts: list[str]
    """Endings of the names of stacked experts' weights."""
    experts_frozen_because: str | None
    """Set when the targets take in the experts, and they cannot be adapted."""


def _matches(name: str, *targets: str) -> bool:
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _ending(name: str, parts: int = 1) -> str:
    """A layer in a list has a number for a name, which alone would match whole blocks too."""
    pieces = name.split(".")
    return ".".join(pieces[-max(parts, 1 + pieces[-1].isdigit()) :])


def _passed_over(model: PreTrainedModel, name: str) -> bool:
    """Routers, whose choices are too fragile to move, and layers whose weight is used without
    calling them: a Mamba block's output, and Gemma 3n's coefficients."""
    path, _, own = name.rpartition(".")
    parent = model.get_submodule(path)
    kind = type(parent).__name__
    routes = "Router" in kind or (own in ("gate", "router") and hasattr(parent, "experts"))
    in_mamba = own == "out_proj" and ("Mamba" in kind or "Mixer" in kind)
    return routes or in_mamba or "AltUp" in kind


def _usual(model: PreTrainedModel, layers: list[str]) -> list[str] | None:
    """PEFT's choice for the architecture, which may be a regular expression."""
    kinds = (model.config.model_type, model.config.get_text_config().model_type)
    usual = next(filter(None, map(USUAL_TARGETS.get, kinds)), None)
    if isinstance(usual, str):
        return sorted({_ending(name) for name in layers if re.fullmatch(usual, name)})
    return usual and [each for each in usual if any(_matches(name, each) for name in layers)]


def _expert_obstacle(model: PreTrainedModel, recipe: Recipe) -> str | None:
    adapter, stored = recipe.adapter, getattr(model.config, "quantization_config", None) or {}
    method = stored.get("quant_method") if isinstance(stored, dict) else stored.quant_method
    obstacles = {
        "PEFT has no LoKr for them": adapter.kind == "lokr",
        "PEFT has no DoRA for them": getattr(adapter, "dora", False),
        "PEFT has no adapter.dropout for them": getattr(adapter, "dropout", 0),
        "they are stored quantized": method not in (None, "bitsandbytes"),
        "Unsloth chooses its own layers": recipe.hardware.backend == "unsloth",
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _is_named(weight: str, target: str) -> bool:
    return _matches(weight, target) or target in _PARTS_OF.get(_ending(weight), ())


def find_targets(model: PreTrainedModel, recipe: Recipe) -> Targets:
    """PEFT only complains when no target at all matches; here each one must."""
    adapter = recipe.adapter
    assert isinstance(adapter, Lora | Lokr)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    kinds, stacked = (*_LINEAR, torch.nn.Embedding), list(expert_weights(model))
    layers = {name: each for name, each in language_modules(model) if isinstance(each, kinds)}
    names, experts = adapter.targets, stacked
    if names in (["auto"], ["all-linear"]):
        layers = {name: each for name, each in layers.items() if not _passed_over(model, name)}
        linear = [n for n, each in layers.items() if isinstance(each, _LINEAR) and each not in ends]
        usual = names == ["auto"] and _usual(model, list(layers))
        names = usual or sorted(set(map(_ending, linear)))
        experts = stacked if not usual else _named_experts(stacked, names)
    else:
        _require_matches(names, list(layers), stacked)
        experts = _named_experts(stacked, names)
    chosen = {n: each for n, each in layers.items() if _matches(n, *names)}
    _refuse_unsupported(recipe, list(chosen.values()), ends)

    if adapter.experts != "auto":
        experts = stacked if adapter.experts else []
    obstacle = _expert_obstacle(model, recipe) if experts else None
    if adapter.experts is True and (obstacle or not stacked):
        cause = obstacle or "this model has no stacked experts"
        raise UserError(f"adapter.experts: the experts cannot be adapted, as {cause}.")
    if stacked:  # Given a bare `up_proj`, PEFT would take the experts too, in some families.
        names = [name for name in names if "." in name]
        names += {_ending(n, 2) for n in chosen if not _matches(n, *names)}
    experts = [] if obstacle else sorted({_ending(name, 2) for name in experts})
    if not names and not experts:
        cause = obstacle or "adapter.experts is false"
        raise UserError(f"adapter.targets: they name only the experts, and {cause}.")
    others = {
        re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name))
        for name, _ in model.named_modules()
        if name not in chosen and _matches(name, *names)
    }
    return Targets(sorted(names), "|".join(sorted(others)) or None, experts, obstacle)


def whole_modules(model: PreTrainedModel, recipe: Recipe) -> list[str]:
    """`adapter.modules_to_save` as the full names of single layers. A tied pair stays together."""
    wanted, modules = getattr(recipe.adapter, "modules_to_save", []), dict(language_modules(model))
    weighted = {name: each for name, each in modules.items() if list(each.parameters(False))}

    def inside(target: str) -> list[str]:
        return [name for name in weighted if f".{target}." in f".{name}."]

    if missing := next((target for target in wanted if not inside(target)), None):
        existing = sorted(set(map(_ending, weighted)))
        raise UserError(
            f"adapter.modules_to_save: no module is called {missing}."
            f"{did_you_mean(missing, existing)} This model has: {', '.join(existing)}."
        )
    names = {name for target in wanted for name in inside(target)}
    ends = {
        name_of(model, e) for e in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    names |= ends if names & ends and is_tied(model) else set()
    stored = getattr(model.config, "quantization_config", None)
    in_4_bits = recipe.hardware.quantization != "none" or stored
    for name in sorted(names):
        layer = modules[name]
        obstacles = {
            "is trained by vocab; type vocab.train=all": name in ends
            and recipe.adds_tokens
            and recipe.vocab.train == "new",
            "is in 4 bits": in_4_bits and name not in ends and isinstance(layer, _LINEAR),
            "has weights beside its layers; name those layers": any(
                list(child.parameters()) for child in layer.children()
            ),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise UserError(f"adapter.modules_to_save: {name} {reason}.")
    return sorted(names)


def _named_experts(stacked: list[str], targets: list[str]) -> list[str]:
    return [weight for weight in stacked if any(_is_named(weight, each) for each in targets)]


def _require_matches(targets: list[str], layers: list[str], stacked: list[str]) -> None:
    missing = [
        target
        for target in targets
        if not any(_matches(name, target) for name in layers)
        and not _named_experts(stacked, [target])
    ]
    if missing:
        existing = sorted(set(map(_ending, [*layers, *stacked])))
        raise UserError(
            f"adapter.targets: no layer is called {' or '.join(missing)}."
            f"{did_you_mean(missing[0], existing)} This model has: {', '.join(existing)}."
        )


def _refuse_unsupported(
    recipe: Recipe, chosen: list[torch.nn.Module], ends: tuple[torch.nn.Module, ...]
) -> None:
    if recipe.adapter.kind == "lokr" and not all(isinstance(e, torch.nn.Linear) for e in chosen):
        raise UserError("adapter: PEFT's LoKr takes no Conv1D layers, as GPT-2 has, and no "
                        "embeddings. Type adapter=all_linear.")  # fmt: skip
    if any(end in chosen for end in ends) and (recipe.adds_tokens or recipe.vocab.train == "all"):
        raise UserError("adapter.targets: vocab trains the embeddings and head; leave them out.")
    if ends[1] in chosen and recipe.trainer.kind == "sft":
        raise UserError("adapter.targets: SFTTrainer refuses to adapt the head. Type trainer=hf.")
    if any("Router" in type(layer).__name__ for layer in chosen):
        raise UserError("adapter.targets: this model's router is no plain layer; leave it out.")


def coverage(bare: PreTrainedModel, recipe: Recipe) -> tuple[dict[str, int], dict[str, int]]:
    """The weight matrices that are adapted and those that are not, counted by their kind."""
    whole = recipe.adapter.kind == "none"
    targets = None if whole else find_targets(bare, recipe)
    own, stacked = dict(language_modules(bare)), expert_weights(bare)
    ends = (bare.get_input_embeddings(), bare.get_output_embeddings())
    counts, saved = (Counter[str](), Counter[str]()), whole_modules(bare, recipe)
    for name, weight in bare.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        if weight.ndim < 2 or name.endswith("bias"):
            continue
        if path not in own:
            kind, adapted = path.removeprefix("model.").split(".")[0], False
        elif name in stacked:
            kind = _ending(name, 2)
            adapted = not targets or kind in targets.experts
        else:
            kind = _ending(path)
            adapted = not targets or (
                _matches(path, *targets.names) and not re.fullmatch(targets.excluded or "", path)
            )
            adapted |= own[path] in ends and (recipe.adds_tokens or recipe.vocab.train == "all")
        counts[not (adapted or path in saved)][kind] += 1
    return dict(counts[0]), dict(counts[1])
