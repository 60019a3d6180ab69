"""A stored run may be anyone's, so whatever it could do beyond training needs the user's yes.

That is running code, reading the environment, and writing outside its own output folder. The user
says yes by `--trust-code`, or by training a recipe of their own with their own code. Where a file
lies proves nothing, so each yes is kept in the record of `runs/permissions.py`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.compose import Composed
from runner.config.input_files import absolute
from runner.config.library import Library
from runner.config.saved import FOR_HYDRA, RECIPE, may_be_stored, output_dir_of
from runner.config.schema import STAGE_PREFIX, Recipe
from runner.config.text import read_text
from runner.config.yaml_files import escape, read_yaml, texts_in
from runner.errors import RunnerError, UserError
from runner.runs import recipe_code
from runner.runs.folder import Run, open_run
from runner.runs.lineage import require_same_base
from runner.runs.permissions import Permission, grant, not_granted

_DESTINATIONS = ("output_dir", "backup.dir")
_HARMLESS = "the callback transformers.EarlyStoppingCallback"
_REFERENCE_TO_A_KEY = re.compile(r"\$\{[\w.]+\}")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")


def _refuse(whose: Path, permissions: list[Permission], otherwise: str = "") -> None:
    if permissions:
        lines = "".join(f"\n  {each.description}" for each in permissions)
        raise UserError(
            f"{whose} would run or use:{lines}\nTo allow that, type --trust-code{otherwise}."
        )


def _of_exports(run: Run) -> list[Permission]:
    return [*recipe_code.of_export(run.adapter_dir), *recipe_code.of_export(run.model_dir)]


def open_with_trust(reference: str | Path, output_dir: str | Path, trust_code: bool) -> Run:
    """Opens a run to use it. With `trust_code`, all the code that it names now is allowed."""
    run = open_run(reference, output_dir)
    recipe = run.stored_recipe
    if trust_code:
        grant([*_of_exports(run), *recipe_code.of_scorers(recipe)])
    with suppress(RunnerError):  # The base may be out of reach, and `model/` does not need it.
        code = [*_of_exports(run), *recipe_code.of_model(recipe.model)]
        if trust_code:
            grant(code)
        elif code and not not_granted(code):
            return Run(run.path, trusted=True)
    return Run(run.path, trusted=trust_code)


def require_for_loading(run: Run, *exports: Path) -> None:
    remote_code = run.stored_recipe.model.trust_remote_code
    # PEFT imports what an adapter names, whatever it is told.
    with_code = (each for each in exports if remote_code or each == run.adapter_dir)
    code = [found for each in with_code for found in recipe_code.of_export(each)]
    # A recipe that allows its base's code says nothing of a folder that someone else filled.
    _refuse(run.path, not_granted(code) if run.trusted else code)


def require_base(run: Run, *exports: Path) -> None:
    """Before it is loaded, with these exports: it is the one that was trained on, and may run."""
    require_same_base(run)
    require_for_loading(run, *exports)
    if not run.trusted:
        _refuse(run.path, list(recipe_code.of_model(run.stored_recipe.model)))


def require_for_converting(run: Run) -> None:
    """llama.cpp's converter runs some models' own code without asking."""
    _refuse(run.path, not_granted(recipe_code.of_export(run.model_dir)))


def require_for_scoring(run: Run, rewards: list[Any], metrics: list[Any]) -> None:
    _refuse(run.path, not_granted(recipe_code.of_entries("objective.rewards", rewards)))
    own = not_granted(recipe_code.of_entries("metrics", metrics))
    _refuse(run.path, own, "; to leave it out, metrics=[]")


def code_of(composed: Composed) -> list[Permission]:
    """All that training would run, apart from the runner and its libraries."""
    return [*recipe_code.of_recipe(composed.recipe), *recipe_code.of_hydra(composed.hydra)]


def _destination(key: str, path: Any) -> Permission:
    return Permission(f"the folder {path}, to write in ({key})", [key, path], key)


def _for_hydra(file: Path) -> Iterator[Permission]:
    """No release saves these sections, and each could name any code."""
    stored = read_yaml(file)
    for key in (*FOR_HYDRA, "sweep"):
        if key in stored:
            yield Permission(f"its own settings under `{key}`", [key, stored[key]])


def _of_stored_file(file: Path) -> Iterator[Permission]:
    """The folders that it names to write in, and what it reads from the environment."""
    stored = read_yaml(file)
    for key in _DESTINATIONS:
        if path := keys.get(stored, key):
            yield _destination(key, path)
    for key, value in keys.flatten(stored).items():
        for text in texts_in(value):
            if _INTERPOLATION.search(_REFERENCE_TO_A_KEY.sub("_", text)):
                yield Permission(f"the interpolation {text} ({key})", [key, text], key)


def _of_stages(recipe: Recipe, library: Library) -> Iterator[Permission]:
    for place in recipe.model.source or []:
        if place.startswith(STAGE_PREFIX):
            with suppress(UserError):  # There is no such recipe, and resolving it will say so.
                text = read_text(library.recipe_file(place.removeprefix(STAGE_PREFIX)))
                yield Permission(f"the stage {place}", [place, text], "model.source")


def _writes_nearby(key: str, composed: Composed, file: Path) -> bool:
    """Whether the key's folder lies in an output folder that the user has chosen."""
    recipe = composed.recipe
    chosen: list[Path | None] = [Path("outputs")]
    if key == "output_dir":  # The run's own name decides what counts as the folder around it.
        chosen.append(output_dir_of(file, recipe.name, recipe.private))
    if "output_dir" in composed.typed:
        chosen.append(Path(absolute(recipe.output_dir)))
    path = recipe.output_dir if key == "output_dir" else recipe.backup.dir
    real = Path(absolute(path or "outputs")).resolve()
    return any(folder and real.is_relative_to(folder.resolve()) for folder in chosen)


def require_for_recipe(composed: Composed, trust_code: bool, trains: bool = True) -> None:
    """For `recipe=RUN` and a sweep's `best.yaml`. Any other recipe is the user's own word."""
    by_folder = Path(str(composed.typed.get("recipe"))).expanduser().is_dir()
    typed = {key.replace("/", ".") for key in composed.typed}
    for file in (each.path for each in composed.files if each.group == "recipe"):
        if not (may_be_stored(file) or (by_folder and file.name == RECIPE)):
            continue
        asked = [
            *recipe_code.of_recipe(composed.recipe),
            *_of_stages(composed.recipe, composed.library),
            *_of_stored_file(file),
        ]
        if trains:
            asked += [*recipe_code.of_hydra(composed.hydra), *_for_hydra(file)]
        needed = [
            each
            for each in asked
            if each.key not in typed
            and each.description != _HARMLESS
            and not (each.content[0] in _DESTINATIONS and _writes_nearby(each.key, composed, file))
        ]
        if trust_code:
            grant([*needed, *_of_exports(Run(file.parent))])
        _refuse(file.parent, not_granted(needed))


def remember_recipe(recipe: Recipe) -> None:
    """The user has asked for this pinned recipe, so its run may use their code and folders again.

    Code from elsewhere, such as a library's function or a model's, needs a yes of its own.
    """
    for key, entries in recipe_code.entries_of(recipe).items():
        own = [each for each in entries if recipe_code.is_in_working_folder(each)]
        grant(recipe_code.of_entries(key, own))
    for key, path in zip(_DESTINATIONS, (recipe.output_dir, recipe.backup.dir), strict=True):
        if path:
            grant([_destination(key, escape(path))])


def remember_export(folder: Path) -> None:
    """For one that was just written, whose code came from a base that was allowed to run."""
    grant(recipe_code.of_export(folder))


def remember_best_recipe(file: Path, composed: Composed) -> None:
    """For a `best.yaml` that was just written from the user's own recipe."""
    grant([*_of_stored_file(file), *_of_stages(composed.recipe, composed.library)])
