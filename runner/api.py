"""The Python API. It imports on use, as every command passes through this package's root."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.runs.folder import Run


def run(
    recipe: str | Path | None = None, overrides: Sequence[str] = (), *, fresh: bool = False
) -> "Run":
    """Train a recipe as the command line would. The run has `id`, `path`, `summary`, `metrics`."""
    from runner import experiment
    from runner.config.compose import compose
    from runner.config.overrides import quote
    from runner.errors import UserError
    from runner.runs.request import Request

    chosen = [f"recipe={quote(str(recipe))}"] if recipe else []
    composed = compose([*chosen, *overrides])
    if composed.recipe.is_sweep:
        command = shlex.join(["python", "-m", "runner", *chosen, *overrides])
        raise UserError(f"{recipe or 'This'} is a sweep; start it with `{command}`.")
    composed.show_notices()
    return experiment.run(composed.recipe, Request(fresh=fresh))


def load(run: "Run | str | Path", output_dir: str | Path = "outputs") -> tuple[Any, Any]:
    """The model and tokenizer of a run, its folder, or a prefix of its id."""
    import runner.preload  # noqa: F401
    from runner.model.loading import load_trained
    from runner.runs.folder import Run, open_run

    loaded = load_trained(run if isinstance(run, Run) else open_run(run, output_dir))
    return loaded.model, loaded.tokenizer
