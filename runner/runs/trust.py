"""The code that a recipe would run. A run's recipe may be anyone's, so its code needs a yes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from runner.config import keys
from runner.config.compose import Composed
from runner.config.saved import FOR_HYDRA, RECIPE, is_saved
from runner.config.schema import Model, Recipe
from runner.config.scores import Entry, targets_of
from runner.config.user_code import own_files
from runner.errors import UserError
from runner.runs import hub
from runner.runs.folder import Run, read_json
from runner.runs.lineage import require_same_base

# Files in which a model names code to import, and the keys that do it.
_NAMES_CODE = {
    "config.json": "auto_map",
    "tokenizer_config.json": "auto_map",
    "adapter_config.json": "megatron_config",
}
_HYDRAS_OWN = (".BasicLauncher", ".BasicSweeper", ".RecipeSweeper")


def has_code(folder: Path) -> bool:
    stored = ((read_json(folder / name), key) for name, key in _NAMES_CODE.items())
    named = any(isinstance(settings, dict) and settings.get(key) for settings, key in stored)
    return named or (folder / "custom_generate").is_dir()


def _refusal(whose: Path, code: list[str], otherwise: str = "") -> UserError:
    lines = "".join(f"\n  {each}" for each in code)
    return UserError(f"{whose} would run:{lines}\nTo allow that, type --trust-code{otherwise}.")


def _of_model(model: Model) -> Iterator[str]:
    """A model that is not pinned yet, and not on disk, may have any code."""
    tokenizer = model.tokenizer and model.tokenizer.source
    for source in model.source or ([tokenizer] if tokenizer else []):
        folder = hub.folder_of(source, model.revision)
        if model.trust_remote_code and model.revision:
            hub.fetch_tokenizer(source, model.revision)
        if model.trust_remote_code and (has_code(folder) or not (folder / "config.json").exists()):
            yield f"the code that comes with {source} (model.trust_remote_code)"
        if model.allow_pickle and model.source and not any(folder.glob("*.safetensors")):
            yield f"the pickled weights of {source} (model.allow_pickle)"


def require_for_loading(run: Run, *exports: Path, with_base: bool = False) -> None:
    """Without a yes `Run.recipe` allows no code, so this only explains why loading would fail."""
    model = run.stored_recipe.model
    own = [each for each in exports if has_code(each)]
    # PEFT imports what an adapter names, whatever it is told.
    code = [f"the code in {e}" for e in own if model.trust_remote_code or e == run.adapter_dir]
    if not run.trusted and (code := [*code, *(_of_model(model) if with_base else ())]):
        raise _refusal(run.path, code)


def require_base(run: Run, *exports: Path) -> None:
    """Before it is loaded, with these exports: it is the one that was trained on, and may run."""
    require_same_base(run)
    require_for_loading(run, *exports, with_base=True)


def require_for_converting(run: Run) -> None:
    """llama.cpp's converter runs some models' own code without asking."""
    if not run.trusted and has_code(run.model_dir):
        raise _refusal(run.path, [f"the code in {run.model_dir}"])


def _is_users_own(target: str, run: Path) -> bool:
    """From the working folder, and not from a run in it. A library has functions for anything."""
    with suppress(UserError):
        files = own_files(target).values()
        return bool(files) and all(
            file.is_relative_to(Path.cwd()) and not file.is_relative_to(run) for file in files
        )
    return True  # There is no such module, as importing it will say.


def require_for_scoring(run: Run, rewards: list[Any], metrics: list[Entry]) -> None:
    for role, entries in (("reward", rewards), ("metric", metrics)):
        foreign = [each for each in targets_of(entries) if not _is_users_own(each, run.path)]
        if foreign and not run.trusted:
            code = [f"the {role} {each}, which is not from the working folder" for each in foreign]
            raise _refusal(run.path, code, "; to leave it out, metrics=[]" * (role == "metric"))


def _named_code(recipe: Recipe) -> list[tuple[str, str]]:
    roles: dict[str, list[Any]] = {
        "callback": recipe.train.callbacks,
        "reward": recipe.rewards,
        "metric": recipe.metrics,
    }
    return [(role, target) for role, entries in roles.items() for target in targets_of(entries)]


def code_of(composed: Composed) -> list[str]:
    """All that training would run, apart from the runner and its libraries."""
    hydra: Any = OmegaConf.to_container(composed.hydra)
    targets = {key: x for key, x in keys.flatten(hydra).items() if key.endswith("._target_")}
    return [
        *(f"the {role} {target}" for role, target in _named_code(composed.recipe)),
        *_of_model(composed.recipe.model),
        *(
            f"{target} (hydra.{key.removesuffix('._target_')})"
            for key, target in targets.items()
            if not str(target).endswith(_HYDRAS_OWN)
        ),
    ]


def require_for_recipe(composed: Composed, trusted: bool, trains: bool) -> None:
    """For `recipe=RUN`. Any other recipe is the user's own word."""
    runs = [file for file in composed.files if file.path.name == RECIPE and is_saved(file.path)]
    for file in () if trusted else runs:
        run = Path(os.path.abspath(file.path.parent))
        code = [
            f"the {role} {target}"
            for role, target in _named_code(composed.recipe)
            if not _is_users_own(target, run) and target != "transformers.EarlyStoppingCallback"
        ]
        code += _of_model(composed.recipe.model)
        if code or (trains and file.settings.keys() & FOR_HYDRA):
            raise _refusal(run, code_of(composed) or ["its own settings for Hydra"])
