"""Works out which of a model's layers an adapter changes, and refuses targets that cannot work."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_TARGETS
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lokr, Lora
from runner.config.schema import Recipe
from runner.errors import UserError, did_you_mean
from runner.model.embeddings import is_tied, name_of
from runner.model.traits import embedding_and_head, expert_weights, language_modules, tower_modules

_LINEAR = (torch.nn.Linear, Conv1D)
# For each weight of stacked experts, the names that dense models give to the matrices in it.
_DENSE_NAMES = {"gate_up_proj": {"gate_proj", "up_proj", "w1", "w3"}, "down_proj": {"w2"}}


@dataclass(frozen=True)
class Targets:
    """The layers and expert weights that an adapter changes, in the form that PEFT takes."""

    names: list[str]
    """The suffixes of the adapted layers' names, for PEFT's `target_modules`."""
    excluded: str | None
    """A regex for modules that match `names` but must not be adapted, as in a vision tower."""
    experts: list[str]
    """The suffixes of the adapted expert weights' names, for PEFT's `target_parameters`."""
    experts_frozen_because: str | None
    """The reason why the model's experts stay frozen although they are targeted, or None."""


def _matches(name: str, *targets: str) -> bool:
    """Returns whether a dotted module name equals one of the targets or has one as its suffix."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _suffix(name: str, parts: int = 1) -> str:
    """Returns the last `parts` parts of a dotted name, and at least two if the last is a number.

    A layer in a list is named by its index, which on its own would match whole blocks too.
    """
    pieces = name.split(".")
    if pieces[-1].isdigit():
        parts = max(parts, 2)
    return ".".join(pieces[-parts:])


def _is_skipped_by_default(model: PreTrainedModel, name: str) -> bool:
    """Returns whether the targets `auto` and `all-linear` leave the named layer out.

    They skip expert routers, whose choices are too fragile to change, and layers whose weight is
    used without calling the layer: a Mamba block's output and Gemma 3n's AltUp coefficients.
    """
    path, _, attribute = name.rpartition(".")
    parent = model.get_submodule(path)
    parent_class = type(parent).__name__
    if "Router" in parent_class or "AltUp" in parent_class:
        return True
    if attribute in ("gate", "router"):
        return hasattr(parent, "experts")
    return attribute == "out_proj" and ("Mamba" in parent_class or "Mixer" in parent_class)


def _peft_default_targets(model: PreTrainedModel, layers: list[str]) -> list[str]:
    """Returns PEFT's default LoRA targets for the architecture that match any of `layers`."""
    model_type = model.config.model_type
    text_model_type = model.config.get_text_config().model_type
    defaults = PEFT_TARGETS.get(model_type) or PEFT_TARGETS.get(text_model_type) or []
    if isinstance(defaults, str):  # PEFT gives a regular expression for some architectures.
        return sorted({_suffix(name) for name in layers if re.fullmatch(defaults, name)})
    return [target for target in defaults if any(_matches(name, target) for name in layers)]


def _all_linear_targets(model: PreTrainedModel, layers: dict[str, torch.nn.Module]) -> list[str]:
    """Returns the name suffixes of the linear layers among `layers`, without the output head."""
    token_layers = embedding_and_head(model)
    linear = [name for name, layer in layers.items() if isinstance(layer, _LINEAR)]
    return sorted({_suffix(name) for name in linear if layers[name] not in token_layers})


def _expert_obstacle(model: PreTrainedModel, recipe: Recipe) -> str | None:
    """Returns the reason why the recipe's adapter cannot change the model's experts, or None."""
    adapter = recipe.adapter
    if adapter.kind == "lokr":
        return "PEFT has no LoKr for them"
    if getattr(adapter, "dora", False):
        return "PEFT has no DoRA for them"
    if getattr(adapter, "dropout", 0):
        return "PEFT has no adapter.dropout for them"
    stored = getattr(model.config, "quantization_config", None) or {}
    method = stored.get("quant_method") if isinstance(stored, dict) else stored.quant_method
    if method not in (None, "bitsandbytes"):
        return "they are stored quantized"
    if recipe.hardware.backend == "unsloth":
        return "Unsloth chooses its own layers"
    return None


def _experts_named_by(targets: list[str], all_experts: list[str]) -> list[str]:
    """Returns the mixture-of-experts weights that the adapter's `targets` name.

    A dense model's layer name counts too: `up_proj` selects the experts' `gate_up_proj`.
    """
    return [
        weight
        for weight in all_experts
        if _matches(weight, *targets) or _DENSE_NAMES.get(_suffix(weight), set()) & set(targets)
    ]


def _expand_targets(
    model: PreTrainedModel, targets: list[str], all_experts: list[str]
) -> tuple[list[str], dict[str, torch.nn.Module], list[str]]:
    """Expands `adapter.targets`, which may be `auto` or `all-linear`, for this model.

    Returns the name suffixes, the layers that they select by full name, and the expert weights.
    """
    layers = {
        name: layer
        for name, layer in language_modules(model)
        if isinstance(layer, (*_LINEAR, torch.nn.Embedding))
    }
    if targets in (["auto"], ["all-linear"]):
        layers = {name: layers[name] for name in layers if not _is_skipped_by_default(model, name)}
        defaults = _peft_default_targets(model, list(layers)) if targets == ["auto"] else []
        names = defaults or _all_linear_targets(model, layers)
        experts = _experts_named_by(names, all_experts) if defaults else all_experts
    else:
        _require_matches(targets, list(layers), all_experts)
        names = targets
        experts = _experts_named_by(names, all_experts)
    chosen = {name: layer for name, layer in layers.items() if _matches(name, *names)}
    return names, chosen, experts


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    """Tells a linear layer from the one in torch's `MultiheadAttention`, which is never called."""
    return isinstance(layer, torch.nn.Linear) and not isinstance(
        layer, NonDynamicallyQuantizableLinear
    )


def _exclusion_pattern(
    model: PreTrainedModel, names: list[str], chosen: Collection[str]
) -> str | None:
    """Returns a regex for the modules that match `names` but are not `chosen`, or None.

    Layer numbers become wildcards, which keeps the regex short.
    """
    patterns = {
        re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name))
        for name, _ in model.named_modules()
        if name not in chosen and _matches(name, *names)
    }
    return "|".join(sorted(patterns)) or None


def find_targets(model: PreTrainedModel, recipe: Recipe) -> Targets:
    """Returns the layers and expert weights of `model` that the recipe's adapter changes.

    Every target must match something, whereas PEFT complains only if no target matches at all.
    """
    adapter = recipe.adapter
    assert isinstance(adapter, Lora | Lokr)
    all_experts = list(expert_weights(model))
    names, chosen, experts = _expand_targets(model, adapter.targets, all_experts)
    _refuse_unsupported(model, recipe, list(chosen.values()))
    if adapter.vision:
        of_tower = {name: each for name, each in tower_modules(model) if _is_plain_linear(each)}
        names = sorted({*names, *map(_suffix, of_tower)})
        chosen |= of_tower

    if adapter.experts != "auto":
        experts = all_experts if adapter.experts else []
    obstacle = _expert_obstacle(model, recipe) if experts else None
    if adapter.experts is True and (obstacle or not all_experts):
        cause = obstacle or "this model has no stacked experts"
        raise UserError(f"adapter.experts: the experts cannot be adapted, as {cause}.")
    experts = [] if obstacle else sorted({_suffix(name, 2) for name in experts})

    if all_experts:  # In some families, PEFT would apply a bare `up_proj` to the experts too.
        dotted = [name for name in names if "." in name]
        lengthened = {_suffix(name, 2) for name in chosen if not _matches(name, *dotted)}
        names = [*dotted, *lengthened]
    if not names and not experts:
        cause = obstacle or "adapter.experts is false"
        raise UserError(f"adapter.targets: they name only the experts, and {cause}.")
    return Targets(sorted(names), _exclusion_pattern(model, names, chosen), experts, obstacle)


def _require_matches(targets: list[str], layers: list[str], all_experts: list[str]) -> None:
    """Raises a UserError if one of `adapter.targets` names neither a layer nor an expert weight."""
    missing = [
        target
        for target in targets
        if not any(_matches(name, target) for name in layers)
        and not _experts_named_by([target], all_experts)
    ]
    if missing:
        existing = sorted(set(map(_suffix, [*layers, *all_experts])))
        raise UserError(
            f"adapter.targets: no layer is called {' or '.join(missing)}."
            f"{did_you_mean(missing[0], existing)} This model has: {', '.join(existing)}."
        )


def _vocab_trains_embeddings(recipe: Recipe) -> bool:
    return recipe.adds_tokens or recipe.vocab.train == "all"


def _refuse_unsupported(
    model: PreTrainedModel, recipe: Recipe, chosen: list[torch.nn.Module]
) -> None:
    """Raises a UserError if the recipe's adapter cannot be put on one of the `chosen` layers."""
    embedding, head = embedding_and_head(model)
    are_all_linear = all(isinstance(layer, torch.nn.Linear) for layer in chosen)
    if recipe.adapter.kind == "lokr" and not are_all_linear:
        raise UserError(
            "adapter: PEFT's LoKr takes no Conv1D layers, as GPT-2 has, and no embeddings. "
            "Type adapter=all_linear."
        )
    if (embedding in chosen or head in chosen) and _vocab_trains_embeddings(recipe):
        raise UserError("adapter.targets: vocab trains the embeddings and head; leave them out.")
    if head in chosen and recipe.trainer.kind == "sft":
        raise UserError("adapter.targets: SFTTrainer refuses to adapt the head. Type trainer=hf.")
    if any("Router" in type(layer).__name__ for layer in chosen):
        raise UserError("adapter.targets: this model's router is no plain layer; leave it out.")


def fully_trained_modules(model: PreTrainedModel, recipe: Recipe) -> list[str]:
    """Returns the full names of the layers that `adapter.modules_to_save` trains in full.

    If the input embedding and the head are tied, naming one of them selects both.
    """
    layers = {name: layer for name, layer in language_modules(model) if _has_weights(layer)}
    names: set[str] = set()
    for target in getattr(recipe.adapter, "modules_to_save", []):
        matching = [name for name in layers if f".{target}." in f".{name}."]
        if not matching:
            existing = sorted(set(map(_suffix, layers)))
            raise UserError(
                f"adapter.modules_to_save: no module is called {target}."
                f"{did_you_mean(target, existing)} This model has: {', '.join(existing)}."
            )
        names.update(matching)
    token_layer_names = {name_of(model, layer) for layer in embedding_and_head(model)}
    if names & token_layer_names and is_tied(model):
        names |= token_layer_names
    for name in sorted(names):
        if obstacle := _full_training_obstacle(model, recipe, layers[name]):
            raise UserError(f"adapter.modules_to_save: {name} {obstacle}.")
    return sorted(names)


def _has_weights(layer: torch.nn.Module) -> bool:
    """Returns whether the module has parameters of its own, not counting those of its children."""
    return bool(list(layer.parameters(recurse=False)))


def _full_training_obstacle(
    model: PreTrainedModel, recipe: Recipe, layer: torch.nn.Module
) -> str | None:
    """Returns the reason why the layer cannot be in `adapter.modules_to_save`, or None."""
    is_token_layer = layer in embedding_and_head(model)
    if is_token_layer and recipe.adds_tokens and recipe.vocab.train == "new":
        return "is trained by vocab; type vocab.train=all"
    is_stored_quantized = bool(getattr(model.config, "quantization_config", None))
    is_quantized = recipe.hardware.quantization != "none" or is_stored_quantized
    if is_quantized and not is_token_layer and isinstance(layer, _LINEAR):
        return "is in 4 bits"
    if any(list(child.parameters()) for child in layer.children()):
        return "has weights beside its layers; name those layers"
    return None


def _adapts_layer(targets: Targets, name: str) -> bool:
    return _matches(name, *targets.names) and not re.fullmatch(targets.excluded or "", name)


def coverage(bare: PreTrainedModel, recipe: Recipe) -> tuple[dict[str, int], dict[str, int]]:
    """Counts the weight matrices that the recipe trains or adapts, and those that stay frozen.

    Both counts are keyed by the kind of layer, such as `q_proj`. `bare` is the base model without
    an adapter.
    """
    targets = None if recipe.adapter.kind == "none" else find_targets(bare, recipe)
    language_layers = dict(language_modules(bare))
    tower = dict(tower_modules(bare)) if recipe.adapter.vision else {}
    all_experts = expert_weights(bare)
    vocab_layers = embedding_and_head(bare) if _vocab_trains_embeddings(recipe) else ()
    fully_trained = fully_trained_modules(bare, recipe)
    adapted = Counter[str]()
    frozen = Counter[str]()
    for name, weight in bare.named_parameters(remove_duplicate=False):
        if weight.ndim < 2 or name.endswith("bias"):
            continue
        path = name.rpartition(".")[0]
        if path not in language_layers:  # A tower or a projector is counted under its own name.
            kind = path.removeprefix("model.").split(".")[0]
            is_adapted = path in tower and (targets is None or _adapts_layer(targets, path))
        elif name in all_experts:
            kind = _suffix(name, 2)
            is_adapted = targets is None or kind in targets.experts
        else:
            kind = _suffix(path)
            is_adapted = (
                targets is None
                or _adapts_layer(targets, path)
                or language_layers[path] in vocab_layers
            )
        if is_adapted or path in fully_trained:
            adapted[kind] += 1
        else:
            frozen[kind] += 1
    return dict(adapted), dict(frozen)
