"""`check` and `preview`: what a recipe would train, found out without training it."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.calls import (
    Overrides,
    Rows,
    api_function,
    compose_call,
    config_folder,
    override_lines,
)
from runner.api.option_limits import checked
from runner.config.cards import read_rental
from runner.config.compose import Composed
from runner.config.machine import planning_on
from runner.config.schema import Hardware, Recipe
from runner.data.scan import scan_data
from runner.resolve import PendingStage, resolve
from runner.runs import trust
from runner.runs.identity import ResolvedRecipe
from runner.scoring.sets import check_sets
from runner.sweeps.space import read_space
from runner.system.console import without_repeats

if TYPE_CHECKING:
    from runner.data.store import Example
    from runner.inspection import Check


@dataclass(frozen=True)
class PreviewRow:
    """One tokenized training example. For a preference pair, it holds the chosen answer."""

    source: str
    """The file and the line that the example comes from."""
    input_ids: list[int]
    labels: list[int]
    """For each token, its id if it counts in the loss, and -100 if it does not."""
    rejected: "PreviewRow | None"
    """The rejected side of a preference pair, or None for any other example."""
    _tokenizer: Any = field(repr=False, compare=False)

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that count in the loss. The first token is never predicted."""
        return sum(label >= 0 for label in self.labels[1:])

    def spans(self) -> list[tuple[str, bool]]:
        """Returns the decoded text in pieces, each with whether its tokens count in the loss."""
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        tokens = zip(self.input_ids, self.labels, strict=True)
        spans = []
        previous_ids: list[int] = []
        for is_trained, group in groupby(tokens, lambda token: token[1] >= 0):
            ids = [token_id for token_id, _ in group]
            # A piece that is decoded alone may lose its leading space, so the last one precedes it.
            text = decode(previous_ids + ids)[len(decode(previous_ids)) :]
            spans.append((text, is_trained))
            previous_ids = ids
        return spans

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "source": self.source,
            "input_ids": self.input_ids,
            "labels": self.labels,
        }
        if self.rejected:
            fields["rejected"] = {
                "input_ids": self.rejected.input_ids,
                "labels": self.rejected.labels,
            }
        return fields


def _resolve_and_scan(recipe: Recipe, config_dir: Path | None) -> ResolvedRecipe | PendingStage:
    """Resolves the recipe, and makes the checks of its data that can run without torch."""
    resolved = resolve(recipe, config_dir)
    scan_data(resolved.recipe)
    check_sets(resolved.recipe, import_functions=False)
    return resolved


def _check_sweep(lines: list[str], config_dir: Path | None, trust_code: bool) -> "Check":
    space = read_space(lines, config_dir)

    def resolve_trial(composed: Composed) -> ResolvedRecipe | PendingStage:
        trust.require_for_recipe(composed, trust_code, trains=False)
        return _resolve_and_scan(composed.recipe, config_dir)

    resolved = space.for_each_trial(space.known_points(), resolve_trial)

    from runner.sweeps.sweep_check import check_sweep  # This imports torch.

    return check_sweep(space, resolved, config_dir)


@api_function
def check(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    multirun: bool = False,
    on: str | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> "Check":
    """Checks a recipe without training it, and returns its row counts, steps and memory estimate.

    Wrong settings or data raise the error that training would raise. For a recipe that sweeps, or
    with `multirun` (Hydra's `-m`), every trial is checked and the result is a `SweepCheck`. `on`
    names a GPU, such as `h100` or `4xa100`, to plan for in place of this machine's hardware.
    """
    rental = None if on is None else read_rental(on)
    folder = config_folder(config_dir)
    lines = override_lines(recipe, overrides, sweeps=multirun)
    lines, composed = compose_call(
        lines, folder, data, eval_data, trust_code=trust_code, sweeps=multirun, trains=False
    )
    with planning_on(rental), without_repeats():
        resolved = _resolve_and_scan(composed.recipe, folder)
        permissions = trust.code_of(replace(composed, recipe=resolved.recipe))
        if multirun or composed.is_sweep:
            result = _check_sweep(lines, folder, trust_code)
        else:
            from runner import inspection  # This imports torch, so the quick checks come first.

            result = inspection.check(composed.recipe, folder)
    return replace(result, code=[permission.description for permission in permissions])


def _preview_row(source: str, sides: Sequence["Example"], tokenizer: Any) -> PreviewRow:
    """Builds a `PreviewRow` from one tokenized example, or from a chosen and a rejected one."""
    chosen, *others = sides
    rejected = _preview_row(source, others, tokenizer) if others else None
    return PreviewRow(
        source, chosen.input_ids.tolist(), chosen.labels.tolist(), rejected, tokenizer
    )


@api_function
def preview(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    rows: int | None = 3,
    held_out: bool = False,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> Iterator[PreviewRow]:
    """Returns an iterator over a recipe's first training examples, as the model sees them.

    `rows` is their number, or None for all. `held_out` gives the held-out examples instead.
    """
    limit = sys.maxsize if rows is None else checked("rows", rows)
    folder = config_folder(config_dir)
    lines = override_lines(recipe, overrides)
    _, composed = compose_call(lines, folder, data, eval_data, trust_code=trust_code, trains=False)
    # Examples are the same on any hardware, so a GPU recipe can be previewed on a laptop.
    on_cpu = composed.recipe.replace(hardware=Hardware(device="cpu"))
    on_cpu = on_cpu.replace("tracker", kind="none")
    _resolve_and_scan(on_cpu, folder)

    from runner import inspection  # This imports torch, so the quick checks come before it.

    plan, _ = inspection.plan_ahead(on_cpu, folder)
    return (
        _preview_row(source, sides, plan.vocabulary.tokenizer)
        for source, sides in inspection.first_examples(plan, limit, held_out)
    )
