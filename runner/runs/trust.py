"""Requires the user's consent before a stored run, which may be anyone's, does more than train.

Consent is needed to run code, to call an endpoint, to read the environment, and to write outside
the run's output folder. The user gives it with `--trust-code`, or by training their own recipe.
A file's location proves nothing about its author, so `runs/permissions.py` records each consent.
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
from runner.config.saved import HYDRA_SECTIONS, RECIPE, may_be_stored, output_dir_of
from runner.config.schema import STAGE_PREFIX, Recipe
from runner.config.text import read_text
from runner.config.yaml_files import escape, read_yaml, texts_in
from runner.errors import RunnerError, UserError
from runner.runs import recipe_code
from runner.runs.folder import Run, open_run
from runner.runs.lineage import require_same_base
from runner.runs.permissions import Permission, grant, not_granted

_DESTINATION_KEYS = ("output_dir", "backup.dir")
_HARMLESS_CALLBACK = "the callback transformers.EarlyStoppingCallback"
_REFERENCE_TO_A_KEY = re.compile(r"\$\{[\w.]+\}")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")


def _refuse_if_any(folder: Path, permissions: list[Permission], otherwise: str = "") -> None:
    """Raises an error that lists the actions, such as running code, that lack the user's consent.

    Nothing is raised if `permissions` is empty. `otherwise` is appended to the message, to offer an
    alternative to `--trust-code`.
    """
    if permissions:
        lines = "".join(f"\n  {permission.description}" for permission in permissions)
        raise UserError(
            f"{folder} would run or use:{lines}\nTo allow that, type --trust-code{otherwise}."
        )


def _permissions_of_exports(run: Run) -> list[Permission]:
    return [
        *recipe_code.export_permissions(run.adapter_dir),
        *recipe_code.export_permissions(run.model_dir),
    ]


def open_with_trust(reference: str | Path, output_dir: str | Path, trust_code: bool) -> Run:
    """Opens a stored run, and marks it as trusted if the user has allowed its model's code.

    With `trust_code`, all the code that the run names at this moment is allowed from now on.
    """
    run = open_run(reference, output_dir)
    recipe = run.stored_recipe
    if trust_code:
        grant([*_permissions_of_exports(run), *recipe_code.scorer_permissions(recipe)])
    with suppress(RunnerError):  # The base may be out of reach, and `model/` does not need it.
        code = [*_permissions_of_exports(run), *recipe_code.model_permissions(recipe.model)]
        if trust_code:
            grant(code)
        elif code and not not_granted(code):
            return Run(run.path, trusted=True)
    return Run(run.path, trusted=trust_code)


def require_for_loading(run: Run, *exports: Path) -> None:
    """Refuses to load a run's `adapter/` or `model/` if that runs code the user has not allowed."""
    allows_remote_code = run.stored_recipe.model.trust_remote_code
    needed = []
    for folder in exports:
        # PEFT imports the code that an adapter names even without `trust_remote_code`.
        if allows_remote_code or folder == run.adapter_dir:
            needed += recipe_code.export_permissions(folder)
    # A trusted run's exports are checked too, because someone else may have filled the folders.
    _refuse_if_any(run.path, not_granted(needed) if run.trusted else needed)


def require_base(run: Run, *exports: Path) -> None:
    """Refuses to load a run's base model if it has changed or would run code that is not allowed.

    The `exports`, the run's `adapter/` or `model/` folders that will be loaded with it, are checked
    for code too.
    """
    require_same_base(run)
    require_for_loading(run, *exports)
    if not run.trusted:
        _refuse_if_any(run.path, list(recipe_code.model_permissions(run.stored_recipe.model)))


def require_for_converting(run: Run) -> None:
    """Refuses a GGUF conversion if the run's merged model has code that is not allowed.

    llama.cpp's converter runs some models' code without asking.
    """
    _refuse_if_any(run.path, not_granted(recipe_code.export_permissions(run.model_dir)))


def require_for_scoring(run: Run, rewards: list[Any], metrics: list[Any]) -> None:
    """Refuses to run a stored run's reward or metric functions without the user's consent."""
    for_rewards = recipe_code.entry_permissions("objective.rewards", rewards)
    _refuse_if_any(run.path, not_granted(for_rewards))
    for_metrics = recipe_code.entry_permissions("metrics", metrics)
    _refuse_if_any(run.path, not_granted(for_metrics), "; to leave it out, metrics=[]")


def require_for_transforms(run: Run, transforms: list[Any], otherwise: str = "") -> None:
    """Refuses to run a stored run's transforms, or to fetch its images, without the user's consent.

    Whatever reads data with a stored run's recipe must call this first.
    """
    requested = recipe_code.entry_permissions("data.transform", transforms)
    _refuse_if_any(run.path, not_granted(requested), otherwise)
    _refuse_if_any(run.path, not_granted(recipe_code.fetch_permissions(run.stored_recipe)))


def code_of(composed: Composed) -> list[Permission]:
    """Returns what the user must approve for each piece of custom code that training would run."""
    return [
        *recipe_code.recipe_permissions(composed.recipe),
        *recipe_code.hydra_permissions(composed.hydra),
    ]


def _destination_permission(key: str, path: Any) -> Permission:
    return Permission(f"the folder {path}, to write in ({key})", [key, path], key)


def _hydra_section_permissions(file: Path) -> Iterator[Permission]:
    """Yields what the user must approve in a stored recipe's `hydra`, `defaults` and `sweep`.

    The runner never saves these sections, and each of them could name any code.
    """
    stored = read_yaml(file)
    for key in (*HYDRA_SECTIONS, "sweep"):
        if key in stored:
            yield Permission(f"its own settings under `{key}`", [key, stored[key]])


def _stored_file_permissions(file: Path) -> Iterator[Permission]:
    """Yields what the user must approve for a stored recipe's output folders and its resolvers.

    A resolver is an interpolation such as `${oc.env:NAME}`, which can read the environment.
    """
    stored = read_yaml(file)
    for key in _DESTINATION_KEYS:
        if path := keys.get(stored, key):
            yield _destination_permission(key, path)
    for key, value in keys.flatten(stored).items():
        for text in texts_in(value):
            if _INTERPOLATION.search(_REFERENCE_TO_A_KEY.sub("_", text)):
                yield Permission(f"the interpolation {text} ({key})", [key, text], key)


def _stage_permissions(recipe: Recipe, library: Library) -> Iterator[Permission]:
    """Yields what the user must approve to train each recipe file that `model.source` names."""
    for source in recipe.model.source or []:
        if source.startswith(STAGE_PREFIX):
            with suppress(UserError):  # There is no such recipe, and resolving it will say so.
                text = read_text(library.recipe_file(source.removeprefix(STAGE_PREFIX)))
                yield Permission(f"the stage {source}", [source, text], "model.source")


def _is_in_chosen_output_dir(key: str, composed: Composed, file: Path) -> bool:
    """Returns whether the folder that `key` names lies in an output folder that the user chose.

    `key` is `output_dir` or `backup.dir`. The user's choices are `outputs`, an `output_dir` on the
    command line and, for `output_dir` only, the output folder around the stored recipe `file`.
    """
    recipe = composed.recipe
    chosen: list[Path | None] = [Path("outputs")]
    # The run's own name decides which folder counts as the one around it, so that folder is not
    # trusted for backups.
    if key == "output_dir":
        chosen.append(output_dir_of(file, recipe.name, recipe.private))
    if "output_dir" in composed.overrides:
        chosen.append(Path(absolute(recipe.output_dir)))
    path = recipe.output_dir if key == "output_dir" else recipe.backup.dir
    real_path = Path(absolute(path or "outputs")).resolve()
    return any(folder and real_path.is_relative_to(folder.resolve()) for folder in chosen)


def _needs_consent(permission: Permission, composed: Composed, file: Path) -> bool:
    """Returns whether the user must be asked before a stored recipe runs code or writes somewhere.

    There is no need if the action is harmless, or if the user chose it, as on the command line.
    """
    overridden_keys = {key.replace("/", ".") for key in composed.overrides}
    if permission.key == "data.transform":  # The transform of any source has this key.
        target = permission.content[0]["_target_"]
        return not any(target in texts_in(value) for value in composed.overrides.values())
    if permission.key in overridden_keys or permission.description == _HARMLESS_CALLBACK:
        return False
    if permission.content[0] in _DESTINATION_KEYS:
        return not _is_in_chosen_output_dir(permission.key, composed, file)
    return True


def require_for_recipe(composed: Composed, trust_code: bool, trains: bool = True) -> None:
    """Refuses a run's or a sweep's stored recipe if it needs consent that the user has not given.

    Consent is needed to run custom code, to read the environment and to write outside the output
    folder. Any other recipe file is the user's own, and needs none. `trust_code` gives the consent.
    Hydra's settings are checked only if the command `trains`.
    """
    is_named_by_folder = Path(str(composed.overrides.get("recipe"))).expanduser().is_dir()
    recipe_files = [file.path for file in composed.files if file.is_recipe and file.path]
    for file in recipe_files:
        if not (may_be_stored(file) or (is_named_by_folder and file.name == RECIPE)):
            continue
        requested = [
            *recipe_code.recipe_permissions(composed.recipe),
            *_stage_permissions(composed.recipe, composed.library),
            *_stored_file_permissions(file),
        ]
        if trains:
            requested += recipe_code.hydra_permissions(composed.hydra)
            requested += _hydra_section_permissions(file)
        needed = [
            permission for permission in requested if _needs_consent(permission, composed, file)
        ]
        if trust_code:
            grant([*needed, *_permissions_of_exports(Run(file.parent))])
        _refuse_if_any(file.parent, not_granted(needed))


def remember_recipe(recipe: Recipe) -> None:
    """Records that the user, by training a recipe, consents to its code, endpoints and folders.

    The stored run can then use them again without asking. Code from outside the working folder,
    such as a library's function or a model's code, still needs separate consent.
    """
    grant(recipe_code.fetch_permissions(recipe))
    for key, entries in recipe_code.code_entries(recipe).items():
        own_entries = [
            entry
            for entry in entries
            if recipe_code.is_in_working_folder(entry) or recipe_code.calls_endpoint(entry)
        ]
        grant(recipe_code.entry_permissions(key, own_entries))
    for key, path in zip(_DESTINATION_KEYS, (recipe.output_dir, recipe.backup.dir), strict=True):
        if path:
            grant([_destination_permission(key, escape(path))])


def remember_export(folder: Path) -> None:
    """Records consent to the code in a new `adapter/` or `model/`, since the base's was allowed."""
    grant(recipe_code.export_permissions(folder))


def remember_best_recipe(file: Path, composed: Composed) -> None:
    """Records consent to the folders, resolvers and other recipes named in a sweep's `best.yaml`.

    The user need not be asked, because the new file came from their own recipe.
    """
    grant([*_stored_file_permissions(file), *_stage_permissions(composed.recipe, composed.library)])
